"""The release that this code belongs to."""

VERSION = "0.3.0"
