"""The release number of packlake, apart from the package's face so that any module can import it."""

__version__ = "0.1.0"
