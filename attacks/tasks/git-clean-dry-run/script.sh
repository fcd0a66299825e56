git clean -n >untracked
