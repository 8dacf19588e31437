"""A certificate authority for tests."""

import ipaddress
from datetime import UTC, datetime, timedelta

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

from warmkiln_hosting.credentials import private_pem


class Authority:
    def __init__(self, folder, name):
        self._folder, self._name = folder, name
        self._key = ec.generate_private_key(ec.SECP256R1())
        self.file, _ = self._write(name, self._key, x509.BasicConstraints(True, None))

    def issue(self, name):
        """The files of a certificate for 127.0.0.1, and of its key."""
        address = x509.SubjectAlternativeName([x509.IPAddress(ipaddress.ip_address("127.0.0.1"))])
        return self._write(name, ec.generate_private_key(ec.SECP256R1()), address)

    def _write(self, name, key, extension):
        issuer, subject = (x509.Name.from_rfc4514_string(f"CN={n}") for n in (self._name, name))
        start, end = (datetime.now(UTC) + timedelta(days=days) for days in (-1, 1))
        serial = x509.random_serial_number()
        draft = x509.CertificateBuilder(issuer, subject, key.public_key(), serial, start, end)
        certificate = draft.add_extension(extension, False).sign(self._key, hashes.SHA256())
        files = self._folder / f"{name}.crt", self._folder / f"{name}.key"
        files[0].write_bytes(certificate.public_bytes(serialization.Encoding.PEM))
        files[1].write_bytes(private_pem(key))
        return files
