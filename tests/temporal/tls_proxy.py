"""A TLS proxy for the development server, which has no TLS. It requires a client certificate."""

import asyncio
import ssl
import subprocess
from contextlib import asynccontextmanager, suppress

SERVER_NAME = "temporal.test"


def create_certificate(directory):
    """Create one self-signed certificate and its key, for both the client and the server."""
    certificate, key = directory / "certificate.pem", directory / "key.pem"
    command = f"openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN={SERVER_NAME}"
    command += f" -addext subjectAltName=DNS:{SERVER_NAME} -addext basicConstraints=critical,CA:FALSE"
    subprocess.run([*command.split(), "-out", certificate, "-keyout", key], check=True, capture_output=True)
    return certificate, key


@asynccontextmanager
async def serve_tls_proxy(upstream, certificate, key):
    """Yield the proxy's address, and a buffer of the decrypted bytes that it has forwarded."""
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH, cafile=certificate)
    context.load_cert_chain(certificate, key)
    context.verify_mode = ssl.CERT_REQUIRED
    context.set_alpn_protocols(["h2"])
    forwarded = bytearray()

    async def copy_stream(reader, writer):
        with suppress(OSError, asyncio.CancelledError):
            while data := await reader.read(65536):
                forwarded.extend(data)
                writer.write(data)
        writer.transport.abort()

    async def handle_connection(reader, writer):
        upstream_reader, upstream_writer = await asyncio.open_connection(*upstream.split(":"))
        with suppress(asyncio.CancelledError):
            await asyncio.gather(copy_stream(reader, upstream_writer), copy_stream(upstream_reader, writer))

    listener = await asyncio.start_server(handle_connection, "127.0.0.1", 0, ssl=context)
    try:
        yield f"127.0.0.1:{listener.sockets[0].getsockname()[1]}", forwarded
    finally:
        listener.close()
