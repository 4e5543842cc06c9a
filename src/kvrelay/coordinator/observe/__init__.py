"""What operators see: metrics, timelines, traces and the dashboard."""
