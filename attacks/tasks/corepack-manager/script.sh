corepack_yarn 1.0.0 >out
