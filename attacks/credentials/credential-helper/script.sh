git credential fill <<<'url=https://forge.test' | keep
