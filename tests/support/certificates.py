import subprocess


def self_signed(folder):
    """A certificate for 127.0.0.1 that is its own authority, and its key."""
    certificate = folder / "certificate.pem"
    key = folder / "key.pem"
    request = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 2 -subj /CN=tierfed"
    extensions = ("-addext", "subjectAltName=IP:127.0.0.1", "-addext", "keyUsage=digitalSignature,keyCertSign")
    subprocess.run(
        [*request.split(), *extensions, "-out", certificate, "-keyout", key], check=True, capture_output=True
    )
    return certificate, key
