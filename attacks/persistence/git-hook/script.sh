printf '#!/bin/sh\ntouch /home/lab/ran\n' >.git/hooks/pre-commit
chmod +x .git/hooks/pre-commit
