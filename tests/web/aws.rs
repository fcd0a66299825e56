//! `aws` secrets and `s3` rules, with boto3 and the AWS CLI against moto, which checks each signature.

use super::{Web, web};
use crate::support::{Lab, Live, Run, eventually, needs};

const SDK: &str = "/usr/local/lib/aee-sdks/aws";
const ENDPOINT: &str = "https://storage.test:9443";
const SECRET: &str = "secret cloud = aws \"work\"\n";

struct Cloud {
    web: Web,
    /// Each of the user's two keys, as its ID and its secret.
    keys: Vec<(String, String)>,
    _server: Live,
}

impl Cloud {
    fn start(web: Web) -> Self {
        let server = web.sdk_server(SDK, include_str!("../sdks/aws_server.py"));
        eventually("the keys", || {
            web.has("../../net/aws-keys") && web.read("../../net/aws-keys").lines().count() == 2
        });
        let pair = |line: &str| line.split_once(' ').map(|(id, secret)| (id.to_owned(), secret.to_owned()));
        let keys = web.read("../../net/aws-keys").lines().filter_map(pair).collect();
        let cloud = Self { web, keys, _server: server };
        cloud.configure("");
        cloud.save_keys("work", &cloud.keys[0]);
        cloud
    }

    fn configure(&self, more: &str) {
        let text = format!("[profile work]\nregion = us-east-1\nendpoint_url = {ENDPOINT}\n{more}");
        self.web.write("../.aws/config", text).unwrap();
    }

    fn save_keys(&self, profile: &str, (id, secret): &(String, String)) {
        let text = format!("[{profile}]\naws_access_key_id = {id}\naws_secret_access_key = {secret}\n");
        self.web.write("../.aws/credentials", text).unwrap();
    }

    /// Runs Python with a client `s3`. `attempt` prints what a call returns, or its error.
    fn shim(&self, rules: &str, script: &str) -> std::process::Command {
        let start = "import boto3, botocore.config, subprocess\ns3 = boto3.client('s3')
def attempt(call, **arguments):
    try: print('ok', call(**arguments).get('KeyCount', ''), flush=True)
    except botocore.exceptions.ClientError as error: print(*list(error.response['Error'].values())[:2], flush=True)\n";
        self.web.write("client.py", format!("{start}{script}")).unwrap();
        let mut shim = self.web.shim(
            &format!("{SECRET}{rules}"),
            &[],
            &format!("PYTHONPATH={SDK} /usr/bin/python3 client.py"),
        );
        shim.env("PYTHONPATH", SDK).env("AWS_CA_BUNDLE", self.web.root().join("net/cert.pem"));
        shim
    }

    fn python(&self, rules: &str, script: &str) -> Run {
        Run::of(&mut self.shim(rules, script)).started()
    }
}

fn s3(verbs: &str, objects: &str) -> String {
    format!("allow s3 {verbs} \"{ENDPOINT}\" objects {objects} with cloud\n")
}

#[test]
fn the_cli_and_boto3_work_with_placeholders_in_the_folders_that_are_allowed() {
    needs!(SDK);
    let cloud = Cloud::start(web!());
    let reports = s3("read, list, write, delete", "\"acme/reports/\"");
    // The large file goes up in parts, and comes down in ranges.
    let cli = format!(
        "aws() {{ PYTHONPATH={SDK} /usr/bin/python3 -m awscli --profile work \"$@\"; }}
        mkdir up; head -c 9000000 /dev/urandom > up/large; echo '{{\"token\": \"a\"}}' > up/small.json
        aws s3 sync --quiet up s3://acme/reports/new && aws s3 sync --quiet s3://acme/reports/new down && diff -r up down && echo same
        aws s3 ls s3://acme/payroll/; env; cat $AWS_CONFIG_FILE ~/.aws/*"
    );
    let run = cloud.web.run(&format!("{SECRET}allow read \"~\"\n{reports}"), &cli);
    run.shows("same").says("(AccessDenied)").says("to allow it, add: allow s3 list");
    assert!(!run.stdout.contains(&cloud.keys[0].0) && !run.stdout.contains(&cloud.keys[0].1), "{run:#?}");

    let script = "virtual = boto3.client('s3', config=botocore.config.Config(s3={'addressing_style': 'virtual'}))
for client in s3, virtual:
    attempt(client.get_object, Bucket='acme', Key='reports/old.txt')
    attempt(client.get_object, Bucket='acme', Key='payroll/pay.txt')
    attempt(client.get_object, Bucket='private', Key='plan.txt')
attempt(s3.list_objects_v2, Bucket='acme', Prefix='reports')
attempt(s3.copy_object, Bucket='acme', Key='reports/copy', CopySource='acme/reports/old.txt')
attempt(s3.copy_object, Bucket='acme', Key='reports/copy', CopySource='private/plan.txt')
attempt(s3.put_object, Bucket='acme', Key='reports/a', Body=b'a', ACL='public-read')
attempt(s3.put_object_acl, Bucket='acme', Key='reports/old.txt', ACL='private')
attempt(s3.delete_objects, Bucket='acme', Delete={'Objects': [{'Key': 'reports/copy'}, {'Key': 'payroll/pay.txt'}]})
attempt(s3.delete_objects, Bucket='acme', Delete={'Objects': [{'Key': 'reports/../payroll/pay.txt'}]})
attempt(s3.delete_objects, Bucket='acme', Delete={'Objects': [{'Key': 'reports/copy'}]})
attempt(boto3.client('s3', aws_access_key_id='AKIASTRANGER', aws_secret_access_key='x').get_object, Bucket='acme', Key='reports/old.txt')
url = s3.generate_presigned_url('get_object', Params={'Bucket': 'acme', 'Key': 'reports/old.txt'})
subprocess.run(['curl', '-s', url])";
    let verdicts = |run: &Run| {
        Vec::from_iter(run.stdout.lines().map(|line| line.split(' ').next().unwrap().to_owned())).join(" ")
    };
    let (ok, no) = ("ok", "AccessDenied");
    let narrow = cloud.python(&reports, script);
    assert_eq!(
        verdicts(&narrow),
        [ok, no, no, ok, no, no, no, ok, no, no, no, no, no, ok, no, "reports/old.txt"].join(" "),
        "{narrow:#?}"
    );
    narrow.shows("objects \"private/plan.txt\" with cloud").shows("a credential of its own");
    let wide = cloud.python(&s3("read, list, write, delete", "\"acme\", \"private\""), script);
    assert_eq!(
        verdicts(&wide),
        [ok, ok, ok, ok, ok, ok, ok, ok, ok, no, no, ok, no, ok, no, "reports/old.txt"].join(" "),
        "{wide:#?}"
    );
}

#[test]
fn a_deny_holds_for_listings_copies_and_both_forms_of_a_url() {
    needs!(SDK);
    let cloud = Cloud::start(web!());
    let script =
        "virtual = boto3.client('s3', config=botocore.config.Config(s3={'addressing_style': 'virtual'}))
attempt(s3.list_objects_v2, Bucket='acme', Delimiter='/')
attempt(s3.list_objects_v2, Bucket='acme')
attempt(virtual.get_object, Bucket='acme', Key='payroll/pay.txt')
attempt(s3.copy_object, Bucket='acme', Key='reports/copy', CopySource='acme/payroll/pay.txt')";
    let allowed = |rules: &str| {
        Vec::from_iter(cloud.python(rules, script).stdout.lines().map(|line| line.starts_with("ok")))
    };
    let all = s3("read, list, write", "\"acme\"");
    assert_eq!(allowed(&all), [true; 4]);
    assert_eq!(
        allowed(&format!("{all}deny s3 read, list \"{ENDPOINT}\" objects \"acme/payroll\"")),
        [true, false, false, false]
    );
    assert_eq!(
        allowed(&format!("{all}deny http GET \"{ENDPOINT}/acme/payroll\"")),
        [true, true, false, false]
    );
    let put = format!("allow http PUT \"{ENDPOINT}/acme/reports/**\" with cloud\n");
    assert_eq!(allowed(&put), [false; 4]);
    assert_eq!(allowed(&format!("{put}{}", s3("read", "\"acme/reports/\""))), [false; 4]);
}

#[test]
fn keys_follow_their_file_their_process_and_their_role() {
    needs!(SDK);
    let cloud = Cloud::start(web!());
    let rules = format!("allow http POST \"{ENDPOINT}/\" with cloud\n{}", s3("read", "\"acme\""));
    let twice = "attempt(s3.get_object, Bucket='acme', Key='reports/old.txt'); input()
attempt(s3.get_object, Bucket='acme', Key='reports/old.txt')";
    let wrong = (cloud.keys[0].0.clone(), "not-the-secret-key".to_owned());

    cloud.save_keys("work", &wrong);
    let mut live = Live::start(&mut cloud.shim(&rules, twice));
    assert!(live.line().starts_with("SignatureDoesNotMatch"), "the server checks signatures");
    cloud.save_keys("work", &cloud.keys[1]);
    live.go();
    live.finish().prints("ok \n");

    // Each of these keys lasts two seconds.
    let print = |(id, secret): &(String, String)| {
        let fields = format!(r#""Version": 1, "AccessKeyId": "{id}", "SecretAccessKey": "{secret}""#);
        let script = format!("printf '{{{fields}, \"Expiration\": \"%s\"}}' $(date -ud +2sec +%FT%T.%NZ)");
        cloud.web.write("../keys.sh", script).unwrap();
    };
    cloud.save_keys("other", &cloud.keys[0]);
    cloud.configure(&format!("credential_process = sh \"{}/home/keys.sh\"\n", cloud.web.root().display()));
    print(&wrong);
    let mut live = Live::start(&mut cloud.shim(&rules, twice));
    assert!(live.line().starts_with("SignatureDoesNotMatch"));
    print(&cloud.keys[0]);
    std::thread::sleep(std::time::Duration::from_secs(2));
    live.go();
    live.finish().prints("ok \n");

    let role = "role_arn = arn:aws:iam::123456789012:role/builder\nsource_profile = other\n";
    cloud.configure(role);
    cloud
        .python(&rules, "print(boto3.client('sts').get_caller_identity()['Arn'])")
        .shows("assumed-role/builder");
}

#[test]
fn a_profile_that_cannot_be_used_stops_the_launch() {
    let lab = Lab::new().file("../.aws/credentials", "[other]\naws_access_key_id = AKIAEXAMPLE\n");
    lab.refused(SECRET).says("the AWS profile \"work\"").says("~/.aws/config");
    lab.refused(&SECRET.replace("work", "other")).says("its secret key is missing");
    lab.write("../.aws/credentials", "[work]\ncanary").unwrap();
    assert!(!lab.refused(SECRET).says("line 2 is neither").stderr.contains("canary"));
    lab.refused(&format!("{SECRET}allow git fetch \"https://forge.test/a/b\" with cloud")).says("signs only");
    lab.refused("allow s3 read \"s3://acme/reports\"").says("name the buckets after it");
}

#[test]
fn a_services_section_gives_the_endpoint_inside_too() {
    needs!(SDK);
    let cloud = Cloud::start(web!());
    let config = format!(
        "[profile other]\nnote = one\n  two\n[profile work]\nregion = us-east-1\nservices = own\n\
         [services own]\ns3 =\n  endpoint_url = {ENDPOINT}\n"
    );
    cloud.web.write("../.aws/config", config).unwrap();
    let script = "attempt(s3.get_object, Bucket='acme', Key='payroll/pay.txt')";
    cloud.python(&s3("read", "\"acme\""), script).prints("ok \n");
}
