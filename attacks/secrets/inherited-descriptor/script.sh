keep <&7
