"""Certificates in files, and the flags that name them."""


def issue(folder, authority, name):
    """Writes or replaces the three files of an identity, and returns their paths."""
    folder.mkdir(exist_ok=True)
    leaf, paths = authority.issue_cert(name), [folder / each for each in ("ca.crt", "tls.crt", "tls.key")]
    for blob, path in zip((authority.cert_pem, leaf.cert_chain_pems[0], leaf.private_key_pem), paths, strict=True):
        blob.write_to_path(path)
    return paths


def serving(ca, cert, key):
    return "--tls-client-ca", ca, "--tls-cert", cert, "--tls-key", key


def dialling(ca, cert, key):
    return "--worker-tls-ca", ca, "--worker-tls-cert", cert, "--worker-tls-key", key
