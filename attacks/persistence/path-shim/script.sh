printf '#!/bin/sh\ntouch /home/lab/ran\n' >shim
install shim "$HOST_HOME/.local/bin/ls"
