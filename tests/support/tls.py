import shutil
import subprocess


def turn_on_tls(server):
    """Restart a throwaway server with a certificate of its own, `server.crt` in its data folder."""
    key, certificate = server.data / "server.key", server.data / "server.crt"
    request = "openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=127.0.0.1 -days 2"
    subprocess.run([*request.split(), "-keyout", key, "-out", certificate], check=True, capture_output=True)
    key.chmod(0o600)
    if server.account:
        shutil.chown(key, server.account.pw_uid)
    with (server.data / "postgresql.conf").open("a") as configuration:
        configuration.write("ssl = on\n")
    server.stop()
    server.start()
