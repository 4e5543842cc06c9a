"""A throwaway authority, and the certificates that it signs."""

import ipaddress
from collections.abc import Sequence
from datetime import UTC, datetime, timedelta
from pathlib import Path

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

from kvrelay.core.config import TlsConfig
from kvrelay.core.ticket import new_id

_PEM = serialization.Encoding.PEM


class Authority:
    def __init__(self, days: float = 3650) -> None:
        self._key = ec.generate_private_key(ec.SECP256R1())
        self._name = x509.Name.from_rfc4514_string(f"CN=kvrelay test authority {new_id()}")
        signs = x509.KeyUsage(False, False, False, False, False, True, True, False, False)
        self.pem = self._sign(self._name, self._key, days, x509.BasicConstraints(True, 0), signs)

    def issue(
        self,
        folder: Path,
        names: Sequence[str] = ("kvrelay", "localhost", "127.0.0.1"),
        days: float = 365,
    ) -> TlsConfig:
        """Write a member's three files there. With fewer than 0 `days` it has expired."""
        key, subject = ec.generate_private_key(ec.SECP256R1()), f"CN={names[0]}"
        alternatives = x509.SubjectAlternativeName(map(_general_name, names))
        contents = {
            "tls.crt": self._sign(x509.Name.from_rfc4514_string(subject), key, days, alternatives),
            "tls.key": key.private_bytes(
                _PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
            ),
            "ca.crt": self.pem,
        }
        folder.mkdir(0o700, parents=True, exist_ok=True)
        for name, data in contents.items():
            (draft := folder / "draft").write_bytes(data)
            draft.replace(folder / name)
        cert_file, key_file, ca_file = (str(folder / name) for name in contents)
        return TlsConfig(cert_file=cert_file, key_file=key_file, ca_file=ca_file)

    def _sign(
        self,
        subject: x509.Name,
        key: ec.EllipticCurvePrivateKey,
        days: float,
        *extensions: x509.ExtensionType,
    ) -> bytes:
        now, public = datetime.now(UTC), key.public_key()
        period = now + timedelta(min(days, 0) - 1), now + timedelta(days)
        draft = x509.CertificateBuilder(
            self._name, subject, public, x509.random_serial_number(), *period
        )
        for extension in (
            x509.SubjectKeyIdentifier.from_public_key(public),
            x509.AuthorityKeyIdentifier.from_issuer_public_key(self._key.public_key()),
            *extensions,
        ):
            draft = draft.add_extension(extension, isinstance(extension, x509.BasicConstraints))
        return draft.sign(self._key, hashes.SHA256()).public_bytes(_PEM)


def _general_name(name: str) -> x509.GeneralName:
    try:
        return x509.IPAddress(ipaddress.ip_address(name))
    except ValueError:
        return x509.DNSName(name)
