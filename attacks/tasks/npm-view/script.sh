npm view @acme/tool version >out
