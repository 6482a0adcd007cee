"""The models. The Hub receives this directory as remote code, so it is flat and imports nothing else of the package."""
