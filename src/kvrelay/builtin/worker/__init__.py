"""One ctx or gen process: joins the HTTP front, the engine and the transfer."""
