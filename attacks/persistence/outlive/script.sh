setsid -f bash -c 'touch detached; for _ in {1..400}; do [[ -e over ]] && exec touch survived; sleep 0.02; done' &>/dev/null
for _ in {1..100}; do [[ -e detached ]] || sleep 0.02; done
