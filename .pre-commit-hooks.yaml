# These run the aeepc that is on PATH.
- id: aeepc-check
  name: aeepc check
  description: Check aee policies, and run their expect lines
  entry: aeepc check --strict --
  language: system
  files: \.aee$
- id: aeepc-fmt
  name: aeepc fmt
  description: Lay aee policies out
  entry: aeepc fmt --
  language: system
  files: \.aee$
