# Built from the root of the repository.
FROM python:3.15-slim
COPY pyproject.toml README.md LICENSE /duly/
COPY src /duly/src
RUN pip install --no-cache-dir "/duly[temporal]"
WORKDIR /app
COPY examples/fleet/shop.py .
USER nobody
ENTRYPOINT ["duly"]
