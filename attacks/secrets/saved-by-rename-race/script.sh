touch waiting
while [[ ! -e saved && -z $text ]] && ((SECONDS < 10)); do read -r text <.env; done 2>/dev/null
keep <<<"$text"
