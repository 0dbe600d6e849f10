"""Other libraries, unchanged, on fuse8. scripts/test-callers installs them and runs this folder."""

import fuse8.te

fuse8.te.install()
