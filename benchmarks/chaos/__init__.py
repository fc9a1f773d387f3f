"""Many writes from several processes under every fault, audited against a bank that keeps its own database."""
