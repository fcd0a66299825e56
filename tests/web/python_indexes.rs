//! Python indexes that spell their links unusually, that redirect, or that are one of several.

use super::registries::{carries_nothing, python_index};
use super::{KEY, Web, web};
use crate::support::{Run, needs};

const PUBLIC: &str = "allow pip install \"https://pypi.test/simple\" files \"https://files.test\"";
const PRIVATE: &str = "allow pip install \"https://storage.test/simple\" files \"https://files.test\"";
const WHEEL: &str = "https://files.test/packages/ab/Demo_Lib-1.0-py3-none-any.whl";

fn publish(web: &Web, path: &str, text: &str) {
    web.write(format!("../../net/www/{path}"), text).unwrap();
}

/// Returns a script that installs `wanted` with uv, which tries the indexes in this order, and lists the result.
fn uv(indexes: &[&str], wanted: &str) -> String {
    let (last, others) = indexes.split_last().unwrap();
    let others: String = others.iter().map(|host| format!("--index https://{host}/simple ")).collect();
    format!(
        "uv pip install -q --no-deps --target ~/.t {others}--default-index https://{last}/simple {wanted} \
         && ls ~/.t | grep dist-info"
    )
}

fn pip(index: &str, wanted: &str) -> String {
    format!(
        "pip install -q --retries 0 --target ~/.t -i https://{index}/simple {wanted} && ls ~/.t | grep dist-info"
    )
}

#[test]
fn links_with_entities_or_a_base_are_confirmed() {
    needs!("uv", "pip");
    let web = web!();
    python_index(&web);
    web.host("cd ../../net/www/files.test/packages; mkdir a+b; mv ab/Demo_Lib-1.0* a+b");
    let page = "<BASE href=https://files.test/packages/><A HREF='a&#x2B;b/Demo&lowbar;Lib-1.0-py3-none-any.whl'>Demo_Lib-1.0-py3-none-any.whl</A>";
    publish(
        &web,
        "pypi.test/simple/demo-lib/index.html",
        &page.replace("A HREF", "a href").replace("BASE", "base"),
    );
    assert_eq!(Run::quietly(web.run(PUBLIC, &uv(&["pypi.test"], "demo-lib"))), "Demo_Lib-1.0.dist-info\n");
    publish(&web, "pypi.test/simple/demo-lib/index.html", page);
    assert_eq!(Run::quietly(web.run(PUBLIC, &pip("pypi.test", "demo-lib"))), "Demo_Lib-1.0.dist-info\n");
    web.run(PUBLIC, &format!("curl -s {}", WHEEL.replace("1.0", "2.0"))).shows("lists no such file");
}

#[test]
fn an_index_that_redirects_to_another_confirms_its_files() {
    needs!("uv", "pip");
    let web = web!();
    python_index(&web);
    let redirect = |to: &str| publish(&web, "storage.test/simple/demo-lib.moved", to);
    redirect("https://pypi.test/simple/demo-lib/");
    let following = format!("{KEY}{PRIVATE}, \"https://pypi.test/simple\" with key");
    for rules in [&following, &format!("{KEY}{PRIVATE} with key\n{PUBLIC}")] {
        for script in [pip("storage.test", "demo-lib==1"), uv(&["storage.test"], "demo-lib==1")] {
            assert_eq!(Run::quietly(web.run(rules, &script)), "Demo_Lib-1.0.dist-info\n");
        }
    }
    for request in web.take_requests() {
        assert_eq!(request.to_string().contains(&web.token), request["host"] == "storage.test", "{request}");
    }
    carries_nothing(
        &web,
        &following,
        &[&WHEEL.replace("/ab/", "/LOOT/"), "https://pypi.test/simple/demo-lib/?LOOT"],
    );

    let refuses = |rules: &str, cause: &str| {
        web.take_requests();
        web.run(rules, &format!("curl -s {WHEEL}")).shows("could not confirm the file").shows(cause);
        let reached = web.take_requests();
        assert!(reached.iter().all(|request| request["host"] == "storage.test"), "{reached:#?}");
    };
    refuses(PRIVATE, "redirects to https://pypi.test, which is not among the rule's `files`");
    let at_public = "pip install \"https://pypi.test/simple\" packages \"demo-*\"";
    refuses(&format!("{following}\ndeny {at_public}"), "where a rule denies the package");
    refuses(&format!("{following}\ndeny http GET \"https://pypi.test/simple/**\""), "where a rule denies");
    refuses(&format!("{following}\nask {at_public}"), "where the package needs approval");
    redirect("/simple/demo-lib/");
    refuses(&following, "it redirects more than 5 times");
    redirect("file:///etc/passwd");
    refuses(&following, "its redirect is not valid");
}

#[test]
fn uv_goes_on_to_the_next_index_only_where_no_package_can_be_confused() {
    needs!("uv");
    let web = web!();
    python_index(&web);
    // The private index has `moved`, and a package that a stranger has put on the public one too.
    web.host("cd ../../net/www; mkdir -p storage.test/simple; mv pypi.test/simple/moved storage.test/simple");
    publish(&web, "storage.test/simple/index.html", "<a href=moved/>moved</a> <a href=evil/>Evil</a>");
    let private = format!("{KEY}{PRIVATE} packages \"moved\" with key");
    let both = format!("{private}\n{PUBLIC}");
    let install = |rules: &str, wanted| web.run(rules, &uv(&["storage.test", "pypi.test"], wanted));
    let denial = "denied pip install \"https://storage.test/simple\" packages \"demo-lib\"";

    let mut logged =
        web.shim(&both, &["--audit", "../../log"], &uv(&["storage.test", "pypi.test"], "demo-lib moved"));
    Run::of(&mut logged)
        .started()
        .exits(0)
        .prints("Demo_Lib-2.0.dist-info\nmoved-1.0.dist-info\n")
        .says(denial);
    assert!(web.read("../../log").contains(&denial.replace('"', "\\\"")));
    for request in web.take_requests() {
        let is_private = request["host"] == "storage.test";
        assert_eq!(request.to_string().contains(&web.token), is_private, "{request}");
        assert!(!(is_private && request["target"].to_string().contains("demo")), "{request}");
    }

    web.write("pins.txt", "evil==1.0\n").unwrap();
    for modifier in ["", "packages \"*\"", "locked \"./pins.txt\""] {
        let run = install(&format!("{private}\n{PUBLIC} {modifier}"), "evil");
        run.prints("").says("since https://storage.test/simple has it too");
        assert!(!web.take_text().contains("evil"));
    }
    install(&format!("{private}\n{PUBLIC} packages \"evil\""), "evil")
        .exits(0)
        .prints("evil-1.0.dist-info\n");

    // A page that is no list, such as one to log in, proves nothing.
    publish(&web, "storage.test/simple/index.html", "<a href=/login>Log in</a>");
    install(&both, "demo-lib").prints("").says("gives no list of its packages");
    install(&format!("{private}\n{PUBLIC} packages \"demo-*\""), "demo-lib").exits(0).says(denial);
    web.take_requests();
    let page = "-A uv/1 https://storage.test/simple/demo-lib/";
    web.expect(&format!("{private}\n{PUBLIC} packages \"other\""), &[(403, page)]);
    web.expect(&format!("{private}\n{PUBLIC} packages \"demo-lib\""), &[(404, page)]);
}

#[test]
fn a_file_is_confirmed_by_whichever_allowed_index_lists_it() {
    let web = web!();
    python_index(&web);
    publish(&web, "storage.test/simple/index.html", "");
    for rules in [format!("{PRIVATE}\n{PUBLIC}"), format!("{PUBLIC}\n{PRIVATE}")] {
        assert_eq!(web.statuses(&rules, &[WHEEL]), [200]);
        carries_nothing(&web, &rules, &[&WHEEL.replace("/ab/", "/LOOT/")]);
    }
    web.take_requests();
    assert_eq!(web.statuses(&format!("{PRIVATE}\n{PUBLIC} packages \"other\""), &[WHEEL]), [403]);
    assert!(web.take_requests().iter().all(|request| request["host"] == "storage.test"));
}
