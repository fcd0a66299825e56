npm pack --silent @jsr/std__path@1.0.0
