"""Being a daemon: the process lock, status, requests and logs."""
