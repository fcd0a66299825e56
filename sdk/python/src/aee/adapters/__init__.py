"""Backends for agent frameworks. Each module needs its framework, which an extra of the package installs."""
