kill -TERM "$(<neighbour)"
