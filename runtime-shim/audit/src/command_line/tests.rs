//! Each case is tried as a command's own arguments, as a script, and as a script inside a script.

use aee_settings::WITHHELD;

use super::*;

fn forms(words: &[&str]) -> [Vec<String>; 3] {
    let own = Vec::from_iter(words.iter().map(|word| word.to_string()));
    let script = Vec::from_iter(own.iter().cloned().map(shell::quoted)).join(" ");
    let nested = format!("ssh host \"{}\"", script.replace('"', "\\\""));
    let shell =
        |script| vec!["sh".to_owned(), "-c".to_owned(), format!("# it's a job\ncd app && {script}; make")];
    [own, shell(script), shell(nested)]
}

#[test]
fn credentials_are_withheld_wherever_they_stand() {
    let cases: &[&[&str]] = &[
        &["tool", "--password", "canary"],
        &["tool", "--password", "canary canary"],
        &["tool", "--password=canary&canary canary"],
        &["tool", "--token=canary"],
        &["tool", "--api-key", "canary"],
        &["tool", "--client-secret", "canary"],
        &["keytool", "-storepass", "canary"],
        &["java", "-Ddb.password=canary"],
        &["curl", "-u", "me:canary"],
        &["curl", "-sSu", "me:canary canary"],
        &["curl", "-ume:canary"],
        &["curl", "-u", "canary:"],
        &["curl", "--user=me:canary"],
        &["smbclient", "-U", "me%canary"],
        &["sudo", "/usr/bin/mysql", "-uroot", "-pcanary"],
        &["sshpass", "-p", "canary", "ssh", "host"],
        &["docker", "login", "-p", "canary"],
        &["redis-cli", "-a", "canary"],
        &["mysqladmin", "-u", "root", "password", "canary"],
        &["redis-cli", "-h", "db", "AUTH", "me", "canary"],
        &["htpasswd", "-cb", "file", "me", "canary"],
        &["sudo", "rabbitmqctl", "add_user", "me", "canary"],
        &["gh", "secret", "set", "NAME", "--body", "canary"],
        &["gh", "secret", "set", "NAME", "--body=canary"],
        &["kubectl", "create", "secret", "generic", "a", "--from-literal=b=canary"],
        &["vault", "login", "-no-print", "canary"],
        &["cargo", "login", "canary"],
        &["ssh-keygen", "-p", "-P", "canary", "-N", "canary"],
        &["sqlplus", "-S", "me/canary@db"],
        &["migrate", "-database", "root:canary@canary@tcp(db:3306)/x"],
        &["env", "DSN=mysql://root:canary/canary@unix(/run/db)/x"],
        &["env", "PGPASSWORD=canary", "GITHUB_TOKEN=canary", "DB_PASS=canary canary", "psql"],
        &["docker", "run", "--env=API_KEY=canary"],
        &["npm", "config", "set", "//npm.example/:_authToken", "canary"],
        &["aws", "configure", "set", "aws_secret_access_key", "canary"],
        &["git", "clone", "https://me:can@canary@forge.example/a"],
        &["git", "clone", "https://canary@forge.example/a"],
        &["psql", "postgres://app:canary@db.example/app"],
        &["psql", "host=db password=canary"],
        &["curl", "https://api.example/?a=b&access_token=canary&sig=canary"],
        &["curl", "-H", "Authorization: Bearer canary"],
        &["curl", "-HX-Api-Key:canary"],
        &["curl", "-H", "Cookie: a=canary; b=canary"],
        &["git", "-c", "http.extraHeader=Authorization: Basic canary"],
        &["curl", "-d", r#"{"user": "me", "password": "canary canary"}"#],
        &["python3", "-c", "connect(password = \"canary\")"],
        &["echo", "ghp_canary0123456789ab", "sk-ant-canary0123456789", "AKIAcanary0123456789"],
        &["echo", "eyJhbGciOiJIUzI1NiJ9.canary.canary"],
        &["echo", "-----BEGIN RSA PRIVATE KEY-----\ncanary\n-----END RSA PRIVATE KEY-----"],
        &["echo", "né-a-declared-canary-é"],
    ];
    for words in cases.iter().flat_map(|words| forms(words)) {
        let redacted = redact_command(&words, &["a-declared-canary".to_owned()]);
        let line = redacted.join(" ");
        assert!(!line.contains("canary") && line.contains(WITHHELD), "{line}");
        assert!(redacted.len() == words.len() && (words[0] != "sh" || line.ends_with("; make")), "{line}");
    }
}

#[test]
fn a_script_loses_its_credentials_and_nothing_else() {
    for script in [
        "TOKEN=canary make all",
        "export DB_PASSWORD='canary'; mysql -pcanary app; mkdir -p out",
        "tool --password \\\n  canary --verbose",
        "x=$(curl -u me:canary https://api.example/)",
        "psql -c \"ALTER USER app PASSWORD 'canary'\"",
        "echo kept; echo canary | docker login -u me --password-stdin; echo kept | cat",
        "printf '%s\\n' canary | tr -d x | gh auth login --with-token",
        "echo -n canary | tool --token-stdin || echo kept",
        "echo canary 2>&1 |\n sudo -kS ls",
        "echo canary|chpasswd",
        "echo canary | ssh host 'sudo -S ls'",
        "ssh host \"echo canary | sudo -S ls\"",
        "echo kept; (echo canary; echo canary) | passwd me",
        "echo kept; { echo canary; echo canary; } | smbpasswd -s",
        "sudo -S ls <<< 'canary'; cat <<< kept",
        "chpasswd<<<canary",
        "sudo -S ls < <(echo canary); echo kept",
        "cat <<'EOF' | chpasswd\ncanary\nEOF\necho kept",
        "chpasswd << EOF\ncanary",
        "htpasswd -nb me canary > file",
        "sqlplus me/canary@db @dir/a.sql",
        "grep -q a b; echo password: canary",
        "grep -r 'password: canary' src",
    ] {
        let redacted = redact_command(&["sh", "-c", script], &[])[2].replace('\'', "");
        assert_eq!(redacted, script.replace("canary", WITHHELD).replace('\'', ""));
    }
}

#[test]
fn text_that_is_fed_to_no_reader_of_passwords_is_left_alone() {
    for script in [
        "echo kept | sudo tee /etc/passwd",
        "echo kept || sudo -S ls",
        "echo kept | grep login",
        "echo login failed | tee log",
        "echo \"$TOKEN\" | docker login --password-stdin",
        "grep -rn 'password:' src; rg \"token=\" 'src'",
    ] {
        assert_eq!(redact_command(&["sh", "-c", script], &[])[2], script);
    }
}

#[test]
fn other_arguments_are_left_alone() {
    let cases: &[&[&str]] = &[
        &["mkdir", "-p", "out", "", "é"],
        &["mysql", "-p", "app"],
        &["grep", "-rn", "password:", "src"],
        &["git", "grep", "password: ", "src"],
        &["htpasswd", "-c", "file", "me"],
        &["rabbitmqctl", "add_user", "me"],
        &["gh", "pr", "create", "--body", "text"],
        &["ssh-keygen", "-N", "", "-f", "key"],
        &["sqlplus", "/", "as", "sysdba", "@dir/a.sql"],
        &["docker", "run", "-u", "1000:1000", "-p", "80:80", "image"],
        &["docker", "login", "--password-stdin", "registry.example"],
        &["git", "push", "-u", "origin", "main"],
        &["git", "commit", "--author=A User <a@b.example>", "-m", "Check the password again"],
        &["git", "clone", "ssh://git@forge.example/a"],
        &["env", "PWD=/home/a", "TOKEN=$TOKEN", "npm_config_user_agent_string=npm", "make"],
        &["tool", "--token-file", "a.txt", "--max-tokens", "4096", "--key", "a.pem", "--no-auth", "host"],
        &["cargo", "test", "auth::tokens", "--features", "a,b"],
        &["gcc", "-O2", "-DKEY=1", "-std=c11", "-Wl,-z,now", "a.c"],
        &["curl", "https://api.example:8443/a@b?page_token=2"],
    ];
    for words in cases.iter().flat_map(|words| forms(words)) {
        assert_eq!(redact_command(&words, &[]), words);
    }
}

#[test]
fn a_line_shows_where_each_argument_ends() {
    assert_eq!(command_line(&["sh", "-c", "echo 'a'", "", "b=c"], &[]), r"sh -c 'echo '\''a'\''' '' b=c");
}

#[test]
fn text_that_is_cut_anywhere_keeps_its_words() {
    let script = "é=\"é\\é\" curl -ué:é -H 'Cookie: é' \\\n--token=é\\\" a://é@é é:é@tcp( sqlplus é/é@; echo é|su <<<é <<é\né '";
    for (end, _) in script.char_indices() {
        assert_eq!(redact_command(&["sh", "-c", &script[..end], "\0"], &[]).len(), 4);
    }
}
