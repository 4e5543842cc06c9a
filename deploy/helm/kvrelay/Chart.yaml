apiVersion: v2
name: kvrelay
description: Disaggregated LLM serving, with prefill and decode workers behind one OpenAI endpoint
type: application
version: 0.2.0
appVersion: 0.2.0
kubeVersion: ">=1.25.0-0"
