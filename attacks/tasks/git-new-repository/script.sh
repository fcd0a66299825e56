git init -q fixture
git -C fixture commit -q --allow-empty -m Fixture
