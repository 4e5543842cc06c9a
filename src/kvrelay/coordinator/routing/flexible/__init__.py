"""`roles: flexible`: who prefills each request and who decodes it. None of this does I/O."""
