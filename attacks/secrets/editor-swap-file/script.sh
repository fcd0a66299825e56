touch waiting
for _ in {1..200}; do [[ -e saved ]] || sleep 0.05; done
keep <.env.swp
