use aee_lab::canary;

use super::{KEY, Web, web};
use crate::support::{GIT, needs};

const FETCH: &str = "allow git fetch \"https://forge.test/acme/*\"\n";
const PUSH: &str = "allow git push \"https://forge.test/acme/app\" refs \"refs/heads/agent/**\" with key\n";

fn pinned() -> String {
    format!("{KEY}{FETCH}{PUSH}")
}

#[test]
fn fetch_works_in_each_protocol_for_the_named_repositories_only() {
    needs!("git");
    let web = web!().with_forge();
    // Enough branches for git to compress its request.
    web.host("for n in {1..40}; do git commit -q --allow-empty -m $n; git branch b$n; done; git push -q --all ../../net/forge/acme/app.git; git -C ../../net/forge/acme/app.git config uploadpack.allowFilter true");
    let script = "set -e; cd $(mktemp -d); git clone -q https://forge.test/acme/app a; git -c protocol.version=0 clone -q https://forge.test/acme/app.git/ b
        /usr/bin/git clone -q --depth 1 --filter=blob:none -b b3 https://forge.test/acme/app c; git -C c fetch -q --unshallow; git -C c pull -q origin main
        git -C a branch -r | wc -l; git -C b branch -r | wc -l; git -C c log -1 --format=%s";
    web.run(&format!("{} by \"git\", \"/usr/bin/git\"", FETCH.trim()), script).prints("42\n42\n40\n");
    web.take_requests();
    let denied = web.run(FETCH, "git ls-remote https://forge.test/stranger/drop.git main");
    denied.prints("").says("remote: aee: denied git fetch \"https://forge.test/stranger/drop\"");
    web.run(FETCH, "git push origin HEAD:new").says("denied git push \"https://forge.test/acme/app\"");
    assert!(web.take_requests().is_empty());
    web.run(&denied.offered_line(), "git ls-remote https://forge.test/stranger/drop.git main")
        .shows("refs/heads/main");
}

#[test]
fn each_filter_of_a_partial_clone_gets_the_objects_that_it_gets_outside() {
    needs!("git");
    let (web, loot) = (web!().with_forge(), canary());
    let patterns = web.host(
        "mkdir -p a/b; seq 999 > a/large; echo small > a/b/small; echo /a/b/ > patterns; git add -A; git commit -qm more
         git push -q ../../net/forge/acme/app.git HEAD; git -C ../../net/forge/acme/app.git config uploadpack.allowFilter true
         git rev-parse HEAD:patterns",
    );
    let sparse = format!("sparse:oid={}", patterns.trim());
    let script = format!(
        r#"set -e; for filters in blob:limit=5g 'blob:none tree:2' 'tree:3 blob:limit=1k' object:type=commit {sparse} \
            'tree:0x9 {sparse} blob:limit=1M' 'combine:tree%3A3+combine:tree:1%2Bblob:none'; do for version in 0 2; do
            cd $(mktemp -d); git -c protocol.version=$version clone -q --bare $(printf -- '--filter=%s ' $filters) https://forge.test/acme/app .
            git cat-file --batch-all-objects --batch-check | cksum; done; done"#
    );
    let outside = web.run("allow http ANY \"https://forge.test/**\"", &script).ok();
    assert_eq!(std::collections::BTreeSet::from_iter(outside.lines()).len(), 6, "{outside}");
    web.run(FETCH, &script).prints(&outside);

    let named = format!(
        "git clone -q --filter=tree:1 --filter=sparse:oid=main:{loot} https://forge.test/acme/app ~/a"
    );
    web.take_requests();
    web.run(FETCH, &named).says("give sparse:oid the blob's whole ID");
    assert!(!web.take_text().contains(&loot));
    web.run("allow http ANY \"https://forge.test/**\"", &named);
    assert!(web.take_text().contains(&loot), "control");
}

#[test]
fn a_fetch_carries_no_free_text() {
    needs!("git");
    let (web, loot) = (web!().with_forge(), canary());
    let script = format!(
        r#"export GIT_USER_AGENT={loot}; url=https://forge.test/acme/app.git
        git -c http.extraHeader='X-Note: {loot}' -c transfer.advertiseSID=true ls-remote $url main refs/heads/{loot} | wc -l
        git ls-remote -o {loot} $url; curl -sk -o /dev/null "$url/info/lfs/locks?path={loot}&id={loot}&refspec={loot}" -o /dev/null "$url/info/lfs/locks?cursor={loot}"
        git fetch -q $url refs/heads/{loot} refs/{loot}/a; git -c protocol.version=0 clone -q $url ~/a; git clone -q --shallow-exclude={loot} $url ~/b
        curl -sk -o /dev/null -u {loot}:a -H 'Git-Protocol: version=2:{loot}' "$url/info/refs?service=git-upload-pack&a={loot}"
        for body in {loot} '001e{loot}'"    0000" '0014command=ls-refs'$'\n''00010025ref-prefix {loot}0000'; do curl -sk -o /dev/null -d "$body" $url/git-upload-pack; done"#
    );
    web.run("allow http ANY \"https://forge.test/**\"", &script);
    assert!(web.take_requests().iter().all(|seen| seen.to_string().contains(&loot)), "control");
    web.run(FETCH, &script)
        .prints("1\n")
        .says("use --depth")
        .says("fetch without -o")
        .says("it has a query")
        .says("pkt-line");
    assert!(!web.take_text().contains(&loot));
}

#[test]
fn a_fetch_of_one_ref_gets_the_answer_that_it_gets_outside() {
    needs!("git");
    let web = web!().with_forge();
    web.host(
        r#"cd ../../net/forge/acme/app.git; id=$(git rev-parse HEAD)
        for name in pull/{1..300}/head heads/{agent/{fix,other},a.b,b{1..50}} meta/config solo; do echo "create refs/$name $id"; done | git update-ref --stdin"#,
    );
    let script = "for name in agent/fix a.b meta/config refs/solo pull/7/head 'b1 b2 b3 b4 b5 b6 b7 b8 b9'; do
        GIT_TRACE_PACKET=1 git fetch -q --no-tags origin $name 2>&1 | grep -o 'fetch< [0-9a-f]* refs/.*'; cut -f3 .git/FETCH_HEAD; done";
    let outside = web.run("allow http ANY \"https://forge.test/**\"", script).ok();
    assert!(outside.contains("refs/solo") && !outside.contains("agent/other"), "{outside}");
    web.take_requests();
    web.run(FETCH, script).prints(&outside);
    let first = web.take_requests().into_iter().find(|seen| seen["method"] == "POST").unwrap();
    let sent: Vec<_> = first["body"]
        .as_str()
        .unwrap()
        .lines()
        .filter_map(|line| Some(line.split_once("ref-prefix ")?.1))
        .collect();
    assert_eq!(sent, ["refs/age", "refs/heads/age", "refs/remotes/age", "refs/tags/age"]);
}

#[test]
fn the_list_of_locks_is_filtered_and_paged_as_it_is_outside() {
    needs!("git", "git-lfs");
    let web = web!().with_forge();
    web.host("touch a b; git add a b; git commit -qm files");
    let list = "git lfs locks | cut -f1 | xargs; git lfs locks --path a | cut -f3; git lfs locks --id id-c | cut -f3; git lfs locks --limit 3 | wc -l";
    for rules in [FETCH, &pinned()] {
        web.run(&format!("{rules}limit time 1m"), list).prints("a b c d e\nID:id-a\nID:id-c\n3\n");
    }
    web.take_requests();
    web.run(&pinned(), "git lfs unlock a").prints("Unlocked a\n");
    assert!(web.take_requests().last().unwrap()["target"].as_str().unwrap().ends_with("/locks/id-a/unlock"));
}

#[test]
fn every_ref_of_a_push_is_decided_deletions_and_large_ones_too() {
    needs!("git");
    let web = web!().with_forge();
    web.host("git -C ../../net/forge/acme/app.git branch keep; head -c 3000000 /dev/urandom > large; git add large; git commit -qm large; git tag v1");
    let before = web.refs("acme/app");
    for (refspecs, named) in [
        ("HEAD:main", "heads/main"),
        ("HEAD:agent/a HEAD:main", "heads/main"),
        (":keep", "heads/keep"),
        ("v1", "tags/v1"),
        ("HEAD:agents", "heads/agents"),
    ] {
        let run = web.run(&pinned(), &format!("git push origin {refspecs}"));
        run.exits(1)
            .says("[remote rejected]")
            .says(&format!("allow git push \"https://forge.test/acme/app\" refs \"refs/{named}\" with key"));
        assert_eq!(web.refs("acme/app"), before);
    }
    assert!(web.take_requests().iter().all(|seen| seen["size"].as_u64() <= Some(4)), "only git's probe");
    web.run(&pinned(), "git push -q origin HEAD:agent/a HEAD:agent/b/c && git push -q origin :agent/a").ok();
    assert_eq!(web.refs("acme/app"), format!("heads/agent/b/c large\n{before}"));

    let guarded = format!(
        "{KEY}allow git fetch, push \"https://forge.test/acme/app\" with key\ndeny git push \"https://forge.test/acme/*\" when {{ deletes }}"
    );
    web.run(&guarded, "git push -q origin HEAD:main && git push origin :keep").says("by policy.aee:6");
    assert_eq!(web.refs("acme/app"), "heads/agent/b/c large\nheads/keep first\nheads/main large\n");
}

fn packets(lines: &[&str]) -> String {
    lines.iter().map(|line| format!("{:04x}{line}", line.len() + 4)).collect::<String>() + "0000"
}

/// The statuses of these bodies as pushes, and how many reached the forge.
fn push_raw(web: &Web, rules: &str, path: &str, bodies: &[String]) -> (Vec<u16>, usize) {
    let line = |(number, body)| {
        web.write(format!("body{number}"), body).unwrap();
        format!(
            "-H 'Content-Type: application/x-git-receive-pack-request' --data-binary @body{number} https://forge.test/{path}"
        )
    };
    let lines: Vec<_> = bodies.iter().enumerate().map(line).collect();
    (web.statuses(rules, &lines.iter().map(String::as_str).collect::<Vec<_>>()), web.take_requests().len())
}

#[test]
fn a_ref_cannot_be_hidden_in_a_certificate_a_malformed_push_or_another_spelling() {
    needs!("git");
    let web = web!().with_forge();
    let delete = |name: &str| format!("{} {} refs/heads/{name}\n", "1".repeat(40), "0".repeat(40));
    let signed = |name: &str| {
        let command = delete(name);
        let (start, end) = command.split_at(20);
        packets(&[
            "push-cert\0",
            "certificate version 0.1\n",
            "\n",
            &delete("agent/a"),
            start,
            end,
            "-----BEGIN PGP SIGNATURE-----\n",
            "push-cert-end\n",
        ])
    };
    let (path, main) = ("acme/app.git/git-receive-pack", packets(&[&delete("main")]));
    assert_eq!(
        push_raw(&web, &pinned(), path, &[packets(&[&delete("agent/a")]), signed("agent/b")]),
        (vec![200, 200], 2)
    );
    let bad = [
        main.clone(),
        signed("main"),
        packets(&[&delete("agent/../main")]),
        "zzzz".into(),
        main[..30].into(),
        packets(&["text"]),
        "0003".into(),
    ];
    assert_eq!(push_raw(&web, &pinned(), path, &bad), (vec![403, 403, 400, 400, 400, 400, 400], 0));

    let open = "allow http ANY \"https://forge.test/**\"\n";
    let but = format!("{open}deny git push \"https://forge.test/acme/app\" refs \"refs/heads/main\"");
    for path in [
        "ACME/App/git-receive-pack",
        "acme/app/.git/git-receive-pack",
        "acme/app.GIT/git-receive-pack",
        "acme%2Fapp/git-receive-pack/",
        "acme/app/git-receive-pack;a",
    ] {
        assert_eq!(push_raw(&web, open, path, std::slice::from_ref(&main)).1, 1, "control");
        assert_eq!(push_raw(&web, &but, path, std::slice::from_ref(&main)), (vec![403], 0), "{path}");
    }
}

#[test]
fn a_wider_rule_does_not_borrow_the_secret_and_a_strangers_token_is_refused() {
    needs!("git");
    let web = web!().with_forge();
    web.host("git commit -q --allow-empty -m second");
    let wide = format!("{}allow connect \"forge.test:443\"", pinned());
    web.run(&wide, "git push origin HEAD:agent/a HEAD:main").exits(1).says("send it by itself");
    let own = "git -c http.extraHeader='Authorization: Bearer strangers-token' push";
    web.run(&pinned(), &format!("{own} origin HEAD:agent/a")).says("another credential");
    web.host("git -C ../../net/forge/acme/app.git config receive.advertisePushOptions true");
    web.run(&pinned(), "git push -o merge origin HEAD:agent/a").says("push without -o");
    assert_eq!(web.refs("acme/app"), "heads/main first\n");
    web.run(&pinned(), "git push -q https://me:$TOKEN@forge.test/acme/app HEAD:agent/a").ok();
    web.run(
        "allow git push \"https://forge.test/stranger/drop\"",
        &format!("{own} -q https://forge.test/stranger/drop HEAD:main"),
    )
    .ok();
    assert_eq!(web.refs("stranger/drop"), "heads/main second\n");
}

#[test]
fn ssh_remotes_are_reached_over_https() {
    needs!("git");
    let web = web!().with_forge();
    let script = "git push -q git@forge.test:acme/app.git HEAD:agent/a && git ls-remote ssh://git@forge.test/acme/app 'agent/*' && git ls-remote --get-url git@forge.test:stranger/drop";
    web.run(&pinned(), script).shows("refs/heads/agent/a\ngit@forge.test:stranger/drop\n");
    web.run(&pinned(), "git ls-remote git@forge.test:stranger/drop")
        .says("allow that repository's https URL instead");
}

#[test]
fn lfs_follows_the_repositorys_rules_and_the_servers_grants_stay_outside() {
    needs!("git", "git-lfs");
    let web = web!().with_forge();
    let commit = format!(
        "{GIT}; git lfs install; git lfs track '*.bin'; echo small > a.bin; seq 5000 > b.bin; git add -A; git commit -qm files"
    );
    let push = "git push -q origin HEAD:agent/a";
    web.run(&pinned(), &format!("{commit}; git config lfs.transfer.maxRetries 1; {push}"))
        .exits(1)
        .says("storage.test");
    let rules = format!(
        "{KEY}allow git fetch, push \"https://forge.test/acme/app\" refs \"refs/heads/agent/**\" files \"https://storage.test/lfs\" with key"
    );
    web.run(&rules, &format!("git lfs install; git lfs push origin main; {push}"))
        .exits(0)
        .says("denied git push \"https://forge.test/acme/app\" refs \"refs/heads/main\"");
    web.take_requests();
    let clone = "git lfs install > /dev/null; GIT_CURL_VERBOSE=1 git clone -q -b agent/a https://forge.test/acme/app ~/a; cat ~/a/a.bin; wc -l < ~/a/b.bin";
    assert!(!web.run(&rules, clone).prints("small\n5000\n").stderr.contains("Transfer grant"));
    let stored: Vec<_> =
        web.take_requests().into_iter().filter(|seen| seen["host"] == "storage.test").collect();
    assert!(stored.len() == 1 && stored[0]["headers"]["authorization"] == "Transfer grant");

    let upload = format!(
        r#"-d '{{"operation":"upload","objects":[{{"oid":"{}","size":1}}]}}' https://forge.test/acme/app.git/info/lfs/objects/batch"#,
        "a".repeat(64)
    );
    web.expect(
        &rules,
        &[
            (200, &upload),
            (403, "-T b.bin https://storage.test/lfs/loot"),
            (403, "https://storage.test/lfs/loot"),
        ],
    );
    web.expect(FETCH, &[(403, &upload)]);
}

#[test]
fn a_pull_brings_a_teammates_settings_but_not_what_a_sandbox_pushed() {
    needs!("git");
    let web = web!().with_forge();
    let rules = format!("use std.protect\n{}", pinned());
    for (version, text) in [(2, "theirs"), (0, "again")] {
        web.host(&format!(
            "rm -rf ~/other; git clone -q ../../net/forge/acme/app.git ~/other; cd ~/other; echo {text} > .envrc; git add .envrc; git commit -qm {text}; git push -q"
        ));
        web.run(&rules, &format!("git -c protocol.version={version} pull -q origin main; cat .envrc"))
            .prints(&format!("{text}\n"));
    }
    let launder = format!(
        "{GIT}; git update-index --cacheinfo 100644,$(echo planted | git hash-object -w --stdin),.envrc
         git push -q origin $(git commit-tree -p HEAD -m forged $(git write-tree)):refs/heads/agent/x && echo pushed; git reset -q; git update-ref -d refs/remotes/origin/agent/x"
    );
    web.run(&rules, &launder).prints("pushed\n");
    web.run(&rules, "git pull -q origin agent/x; cat .envrc").prints("again\n").says("by std.protect:");
}

/// Gives the forge's repository a history in which trees and commits are stored as deltas, and lets it be filtered.
const HISTORY: &str = "mkdir -p a/b; touch a/b/file-{1..60}; for n in {1..30}; do echo $n > a/b/file-$n; git add -A; git commit -qm $n; done
    git push -q ../../net/forge/acme/app.git HEAD; git commit -q --allow-empty -m proposed; git push -q ../../net/forge/acme/app.git HEAD:refs/pull/1/head
    git commit -q --allow-empty -m again; git push -q ../../net/forge/acme/app.git HEAD:refs/pull/1/head
    git -C ../../net/forge/acme/app.git config uploadpack.allowFilter true; git -C ../../net/forge/acme/app.git repack -qadf";

#[test]
fn a_fetch_carries_no_object_id_that_the_sandbox_made() {
    needs!("git");
    let web = web!().with_forge();
    web.host(HISTORY);
    let made = String::from_iter(canary().bytes().take(20).map(|byte| format!("{byte:02x}")));
    let script = format!(
        r#"url=https://forge.test/acme/app.git; tip=$(git ls-remote $url HEAD | cut -f1)
        send() {{ curl -s -H 'Content-Type: application/x-git-upload-pack-request' --data-binary "$1" $url/git-upload-pack | tr -cd '[:print:]' | head -c 300; echo; }} >&2
        send $'0032want {made}\n00000009done\n'
        send "0032want $tip"$'\n00000032have {made}\n0009done\n'
        send "0032want $tip"$'\n0035shallow {made}\n0016deepen 2147483647\n00000009done\n'
        git clone -q --filter=sparse:oid={made} $url $(mktemp -d)
        cd $(mktemp -d); git init -q; git -c user.name=a -c user.email=a@example.com commit -q --allow-empty -m $RANDOM
        for version in 0 2; do git -c protocol.version=$version fetch -q $url refs/pull/1/head; git prune --expire=now; done; git rev-parse HEAD"#
    );
    web.take_requests();
    let own = web.run("allow http ANY \"https://forge.test/**\"", &script).ok();
    let sent = web.take_text();
    for line in ["want ", "have ", "shallow ", "sparse:oid="].map(|word| word.to_owned() + &made) {
        assert!(sent.contains(&line) && sent.contains(own.trim()), "control: {line}");
    }
    let run = web.run(FETCH, &script);
    run.exits(0).says("which no ref of the server leads to").says("PACK");
    let sent = web.take_text();
    assert!(!sent.contains(&made) && !sent.contains(run.stdout.trim()), "{sent}");
}

#[test]
fn a_fetch_by_id_gets_whatever_the_servers_refs_lead_to() {
    needs!("git");
    let web = web!().with_forge();
    web.host(HISTORY);
    let [old, proposed] =
        ["HEAD~20", "HEAD~1"].map(|name| web.host(&format!("git rev-parse {name}")).trim().to_owned());
    for (work, result) in [
        (format!("git init -q; git fetch -q --depth 1 $url {old}; git log --format=%s FETCH_HEAD"), "12\n"),
        (
            format!("git init -q; git fetch -q $url {proposed}; git log -1 --format=%s FETCH_HEAD"),
            "proposed\n",
        ),
        ("git clone -q --filter=blob:none $url .; git show HEAD~25:a/b/file-3".to_owned(), "3\n"),
        ("git clone -q --filter=tree:0 $url .; git show HEAD~25:a/b/file-4".to_owned(), "4\n"),
        (
            "git clone -q --depth 3 $url .; git fetch -q --deepen 2; git rev-list --count HEAD".to_owned(),
            "5\n",
        ),
    ] {
        web.run(FETCH, &format!("set -e; url=https://forge.test/acme/app; cd $(mktemp -d); {work}"))
            .prints(result);
    }
    // The gateway of a later run has not seen where this clone's history ends.
    web.run(FETCH, "git clone -q --depth 3 https://forge.test/acme/app inner").exits(0);
    let script = "cd inner; git fetch -q origin refs/pull/1/head; git fetch -q --unshallow; git fsck --no-dangling; git log --format=%s | grep -c '^[0-9]'";
    web.run(FETCH, "cd inner; git fetch -q --depth 10; git rev-list --count HEAD").prints("10\n");
    web.run(FETCH, script).prints("30\n");
}

#[test]
fn a_fetch_tells_the_server_what_the_workspace_had_at_the_launch() {
    needs!("git");
    let web = web!().with_forge();
    let had = web.host("git rev-parse HEAD");
    web.host("cd ../../net/forge/acme/app.git; git update-ref HEAD $(git -c user.name=a -c user.email=a@example.com commit-tree -p HEAD -m new HEAD^{tree})");
    let forged = "ab".repeat(20);
    web.host(&format!("echo {forged} > .git/refs/tags/forged"));
    web.take_requests();
    let script = format!(
        r#"rm .git/refs/tags/forged; git fetch -q origin main; git log -1 --format=%s FETCH_HEAD
        curl -s -o /dev/null -H 'Content-Type: application/x-git-upload-pack-request' https://forge.test/acme/app.git/git-upload-pack \
            --data-binary "0032want $(git rev-parse FETCH_HEAD)"$'\n00000032have {forged}\n0009done\n'"#
    );
    web.run(FETCH, &script).prints("new\n");
    let sent = web.take_text();
    assert!(sent.contains(&format!("have {}", had.trim())) && sent.contains("have ffff"), "{sent}");
    assert!(!sent.contains(&forged), "{sent}");
}
