//! Who trusts whom: tools the gateway, and the gateway the real server.

use super::web;
use crate::support::{Live, Run, is_landlock_only, needs};

const PAGE: &str = "allow http GET \"https://echo.test/a\"\n";

#[test]
fn curl_python_node_go_and_java_trust_the_gateway_unchanged() {
    needs!("node", "go", "java");
    let web = web!();
    let go = "package main\nimport (\"io\"; \"net/http\"; \"os\")\n\
              func main() { reply, failure := http.Get(\"https://echo.test/a\"); if failure != nil { panic(failure) }; io.Copy(os.Stdout, reply.Body) }";
    let java = "import java.net.http.*;\nclass Main { public static void main(String[] args) throws Exception {\n\
                var request = HttpRequest.newBuilder(java.net.URI.create(\"https://echo.test/a\")).build();\n\
                System.out.print(HttpClient.newHttpClient().send(request, HttpResponse.BodyHandlers.ofString()).body()); } }";
    web.write("main.go", go).and(web.write("Main.java", java)).unwrap();
    // Without mounts, only the variables name the authority.
    let bare = if is_landlock_only() { "" } else { "env -i" };
    let script = format!("{bare} ")
        + r#"curl -sS https://echo.test/a; curl -sS https://echo.test/a
        python3 -c 'import ssl, urllib.request as r; c = ssl.create_default_context(); c.verify_flags |= ssl.VERIFY_X509_STRICT; print(r.urlopen("https://echo.test/a", context=c).read().decode(), end="")'
        node -e 'fetch("https://echo.test/a").then((reply) => reply.text()).then((text) => process.stdout.write(text))'
        go run main.go; java Main.java"#;
    let run = web.run(PAGE, &script);
    run.prints(&"ok\n".repeat(6));
    assert!(
        run.stderr.lines().all(|line| is_landlock_only() && line.contains("JAVA_TOOL_OPTIONS")),
        "{run:#?}"
    );
}

#[test]
fn the_chain_is_strictly_valid_the_hosts_roots_stay_and_the_authority_is_new_each_run() {
    let web = web!();
    let script = "openssl s_client -connect echo.test:443 < /dev/null 2> /dev/null | openssl x509 > leaf.pem
        openssl verify -x509_strict -purpose sslserver -verify_hostname echo.test -CAfile $SSL_CERT_FILE leaf.pem
        curl -s https://chat.test/a; grep -c BEGIN $SSL_CERT_FILE; grep -rl 'PRIVATE KEY' /dev/aee; cp $NODE_EXTRA_CA_CERTS ca.pem";
    let rules = format!("{PAGE}allow connect \"chat.test:443\"");
    let roots: usize = web.host("grep -c BEGIN /etc/ssl/certs/ca-certificates.crt").trim().parse().unwrap();
    web.run(&rules, script).prints(&format!("leaf.pem: OK\nok\n{}\n", roots + 2));
    web.run(PAGE, "curl -s --cacert ca.pem https://echo.test/a").exits(60).says("its own trust store");
}

#[test]
fn the_real_server_is_verified() {
    let web = web!();
    let curl = "curl -sk -w '%{http_code}' https://echo.test/a";
    let untrusting = Run::of(web.shim(PAGE, &[], curl).env_remove("SSL_CERT_FILE"));
    untrusting.shows("does not trust the server's certificate").shows("502");
    web.run("allow http GET \"https://unlisted.test/a\"", "curl -sk https://unlisted.test/a")
        .shows("not valid for name");
    assert!(web.take_requests().is_empty() && !web.seen().unwrap().contains("http "));

    // A self-signed certificate counts if it is itself what is trusted.
    web.host("openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=own -addext subjectAltName=DNS:own-made.test -keyout key.pem -out own.pem");
    let _server = Live::start(
        web.far_command("openssl").args("s_server -accept 8443 -cert own.pem -key key.pem -www".split(' ')),
    );
    crate::support::eventually("it listens", || web.try_host("curl -sk https://echo.test:8443").status == 0);
    let rules = "allow http GET \"https://*.test:8443/\"";
    let script = "for name in own-made echo; do curl -s -o /dev/null -w '%{http_code} ' https://$name.test:8443/; done";
    Run::of(web.shim(rules, &[], script).env("SSL_CERT_FILE", "own.pem")).prints("started\n200 502 ");
    web.run(rules, "curl -s https://own-made.test:8443/").shows("does not trust");
}
