//! Passphrases: `vblk crypt`, with the stack up and down, and the questions on a terminal.

mod key_files;
mod snapshots;

use serde_json::json;
use vblk_testkit::{Load, MIB, Stack, Terminal, assert_says, contains, wait_until};

use crate::{CRYPT, assert_filled, fill, plain_stack, small, started};

const CHEAP: &str = "--pbkdf-force-iterations 1000";
const FORMATS: [&str; 2] = ["luks1", "luks2"];

/// A volume that is quick to open with "one", which is in `web.key` and in the file `one`. The
/// files `two` and `three` hold their names too.
fn volume(format: &str) -> Stack {
    use vblk_crypt::luks::{self, Hash, Options, Pbkdf, Version};
    let stack = small(&[CRYPT]);
    ["one", "two", "three"].into_iter().for_each(|name| stack.write(name, name));
    stack.write("web.key", "one");
    let version = if format == "luks1" { Version::Luks1 } else { Version::Luks2 };
    let pbkdf = Pbkdf::Pbkdf2 { hash: Hash::Sha256, iterations: 1000 };
    let options = Options { version, sector_size: 512, pbkdf };
    stack.write("a.img", luks::format(&options, b"one", fastrand::fill).unwrap().1);
    stack.open("a.img").set_len(32 * MIB as u64).unwrap();
    stack
}

/// The arguments for `vblk crypt`, with files of the stack's folder.
fn args(stack: &Stack, verb: &str, old: Option<&str>, new: Option<&str>) -> String {
    let path = |name| stack.path(name).display().to_string();
    let old = old.map(|name| format!("--key-file {}", path(name))).unwrap_or_default();
    let new = new.map(|name| format!("--new-key-file {} {CHEAP}", path(name))).unwrap_or_default();
    format!("crypt {verb}-key secret {old} {new}")
}

fn crypt(stack: &Stack, verb: &str, old: Option<&str>, new: Option<&str>) -> String {
    stack.run(&args(stack, verb, old, new)).ok()
}

#[test]
#[ignore = "needs cryptsetup"]
fn passphrases_change_under_a_load_and_cryptsetup_agrees() {
    for format in FORMATS {
        let mut stack = started(volume(format));
        let load = Load::start(stack.vhost("web.vhost"), 1, 8, 4 * MIB);
        let opening = |stack: &Stack| {
            load.advance(100);
            let test = "cryptsetup open --disable-locks --test-passphrase a.img --key-file";
            ["one", "two", "three"].map(|key| stack.tool(test).arg(key).run().code == Some(0))
        };
        crypt(&stack, "add", None, Some("two"));
        assert_eq!(opening(&stack), [true, true, false]);
        stack.kill("secret");
        crypt(&stack, "change", Some("two"), Some("three"));
        assert_eq!(opening(&stack), [true, false, true]);
        stack.set("crypt.secret.key_file = 'three'");
        crypt(&stack, "remove", Some("one"), None);
        assert_eq!(opening(&stack), [false, false, true]);

        let (_, model) = load.finish();
        stack.restart();
        model.verify(&stack.nbd("web.nbd").read(0, model.span()).unwrap());
        let dump = stack.tool("cryptsetup luksDump --disable-locks a.img").ok();
        assert_eq!(dump.matches(": ENABLED").chain(dump.matches(": luks2\n")).count(), 1, "{dump}");
    }
}

#[test]
#[ignore = "needs cryptsetup"]
fn labels_flags_and_tokens_outlast_changes() {
    let stack = volume("luks2");
    stack.unset("crypt.secret.pbkdf");
    let cryptsetup = |args: &str| stack.tool("cryptsetup --disable-locks").args(args).ok();
    let new = format!("--new-key-file {}", stack.path("two").display());
    stack.run(&format!("crypt add-key secret {new}")).ok();
    cryptsetup("config a.img --label mine --subsystem ours");
    cryptsetup("config a.img --key-slot 1 --priority prefer");
    cryptsetup("token add a.img --key-description ring --key-slot 1");
    assert_says(&cryptsetup("luksDump a.img"), &["argon2id"]);
    cryptsetup("open --test-passphrase a.img --key-file two");

    stack.set("crypt.secret.pbkdf = 'pbkdf2'");
    crypt(&stack, "change", Some("two"), Some("three"));
    let kept = ["mine", "ours", "Key description: ring"];
    assert_says(
        &cryptsetup("luksDump a.img"),
        &[&kept[..], &["preferred", "Keyslot:    1"]].concat(),
    );
    crypt(&stack, "remove", Some("three"), None);
    let dump = cryptsetup("luksDump a.img");
    assert_says(&dump, &kept);
    assert!(!dump.contains("Keyslot:"), "{dump}");
}

#[test]
fn guests_are_served_while_a_passphrase_is_hashed() {
    let stack = started(volume("luks2"));
    let load = Load::start(stack.vhost("web.vhost"), 1, 8, 4 * MIB);
    let slow =
        args(&stack, "add", None, Some("two")).replace(CHEAP, "--pbkdf-force-iterations 200000000");
    let mut hashing = vblk_testkit::Process::spawn(&mut stack.command(&slow));
    let stat = format!("/proc/{}/stat", hashing.pid());
    wait_until("a second of hashing", || {
        let stat = std::fs::read_to_string(&stat).unwrap();
        stat.split(' ').nth(13).unwrap().parse::<u64>().unwrap() > 100
    });
    load.advance(1000);
    assert!(hashing.is_running());
    assert_eq!(stack.restarts("secret"), 0);
    load.finish();
}

#[test]
fn commands_work_with_the_stack_down_whatever_the_key_file_holds() {
    for format in FORMATS {
        let mut stack = crate::used(volume(format));
        let changed = stack.run(&args(&stack, "change", None, Some("two")));
        assert_says(&changed.stderr, &["web.key no longer opens", "run `cp ", "two "]);
        changed.ok();
        stack.refuses("up", 1, &["web.key opens no key slot"]);
        // Twice, as removing a passphrase must remove it from every slot.
        crypt(&stack, "add", Some("two"), Some("two"));
        crypt(&stack, "add", Some("two"), Some("one"));
        crypt(&stack, "remove", Some("two"), None);
        stack.refuses(&args(&stack, "add", Some("two"), Some("three")), 1, &["two opens no key"]);
        stack.up();
        assert_filled(&stack, 1);
    }
}

#[test]
fn what_would_lock_the_user_out_or_makes_no_sense_is_refused() {
    for format in FORMATS {
        let stack = started(volume(format));
        let refuses =
            |verb, old, new, words: &[&str]| stack.refuses(&args(&stack, verb, old, new), 1, words);
        refuses("remove", None, None, &["last passphrase"]);
        crypt(&stack, "add", None, Some("two"));
        refuses("remove", Some("one"), None, &["`key_file`", "remove-key secret --key-file"]);
        stack.write("line", "one\n");
        stack.write("empty", "");
        refuses("add", Some("line"), Some("three"), &["line opens no key slot", "newline"]);
        refuses("add", None, Some("empty"), &["empty is empty"]);
        refuses("add", None, Some("absent"), &["absent cannot be read"]);
        refuses("add", None, Some("/dev/zero"), &["larger than 8 MiB"]);
        refuses("add", None, None, &["no terminal", "--new-key-file"]);
        stack.refuses("crypt add-key secret --pbkdf-force-iterations 9", 2, &["under 1000"]);
        stack.refuses("crypt add-key a", 2, &["no [crypt.a]"]);

        let wrong = json!({"node": "secret", "old": [{"slot": 1, "key": "A".repeat(86) + "=="}]});
        let error = stack.unchanged_by(|| stack.call("crypt.remove-key", wrong)).unwrap_err();
        assert_says(&error.to_string(), &["does not open slot 1"]);
    }
    plain_stack().refuses("crypt add-key secret", 2, &["no passphrases"]);
    let stack = volume("luks2");
    stack.set("file.a.read_only = true");
    stack.refuses(&args(&stack, "add", None, Some("two")), 1, &["read-only"]);
}

const ASKS: &str = "Passphrase for crypt \"secret\": ";
const ASKS_NEW: &str = "New passphrase for crypt \"secret\": ";
const AGAIN: &str = "The same again: ";

fn without_key_file(stack: Stack) -> Stack {
    stack.unset("crypt.secret.key_file");
    stack
}

#[test]
fn up_asks_twice_for_a_new_header_and_never_for_a_restart() {
    let mut stack = without_key_file(small(&[CRYPT]));
    let mut up = Terminal::start(stack.command("up"));
    up.answer(ASKS_NEW, "\n").expect("cannot be empty");
    up.answer(ASKS_NEW, "sésame\n").answer(AGAIN, "sesame\n").expect("differ");
    up.answer(ASKS_NEW, "open\tsésame \n").answer(AGAIN, "open\tsésame \n").expect("ready");
    stack.kill("router");
    stack.wait_for_state("web", "ok");
    let load = Load::start(stack.vhost("web.vhost"), 1, 8, 4 * MIB);
    stack.kill("secret");
    stack.run("restart secret").ok();
    load.advance(300);
    let (_, model) = load.finish();
    stack.run("down").ok();
    up.ends_with(0);
    assert!(!contains(&up.screen, "sésame".as_bytes()), "the passphrase was shown");

    stack.write("web.key", "open\tsésame ");
    stack.set(CRYPT);
    stack.up();
    model.verify(&stack.nbd("web.nbd").read(0, model.span()).unwrap());
}

#[test]
fn up_asks_three_times_and_answers_commands_meanwhile() {
    let stack = without_key_file(volume("luks1"));
    stack.set(crate::OTHER_DISK);
    let mut up = Terminal::start(stack.command("up"));
    up.expect(ASKS);
    stack.wait_for_state("other", "ok");
    stack.kill("router");
    up.answer("", "two\n");
    up.answer(ASKS, "\n").answer(ASKS, "three\n");
    up.expect("none of the 3 passphrases").expect("ready");

    // In a stack that runs, Ctrl-C declines the question and ends nothing else.
    let restart = || vblk_testkit::Process::spawn(&mut stack.command("restart secret"));
    let declined = restart();
    up.answer(ASKS, "\x03");
    declined.wait().fails(1);
    let accepted = restart();
    up.answer(ASKS, "two\n").expect("opens no key slot").answer(ASKS, "one\n");
    accepted.wait().ok();
    fill(&stack, 1);
    assert_filled(&stack, 1);
}

#[test]
fn a_question_ends_with_ctrl_c_or_down_and_needs_a_terminal() {
    let stack = without_key_file(volume("luks2"));
    stack.refuses("up", 1, &[r#"crypt "secret""#, "no `key_file`", "no terminal"]);
    Terminal::start(stack.command("up")).answer(ASKS, "on\x03").ends_with(1);
    Terminal::start(stack.command("crypt add-key secret")).answer(ASKS, "\x03").ends_with(1);

    let mut up = Terminal::start(stack.command("up"));
    up.expect(ASKS);
    stack.run("down").ok();
    up.ends_with(0);
}

#[test]
fn commands_ask_for_what_they_are_not_given() {
    let mut stack = without_key_file(volume("luks2"));
    let session = |args: &str| Terminal::start(stack.command(&format!("crypt {args}")));
    let (add, change) = (format!("add-key secret {CHEAP}"), format!("change-key secret {CHEAP}"));
    session(&add).answer(ASKS, "two\n").expect("opens no key slot").ends_with(1);
    session(&add).answer(ASKS, "one\n").answer(ASKS_NEW, "2\n").answer(AGAIN, "2\n").ends_with(0);
    let mut changing = session(&change);
    changing.answer(ASKS, "2\n").answer(ASKS_NEW, "two\n").answer(AGAIN, "two\n").ends_with(0);
    stack.set("crypt.secret.key_file = 'two'");
    session("remove-key secret --ask").answer(ASKS, "one\n").ends_with(0);
    stack.refuses("crypt remove-key secret", 1, &["last passphrase"]);
    stack.up();
}

#[test]
fn format_asks_and_leaves_nothing_of_the_other_version() {
    let stack = without_key_file(volume("luks2"));
    stack.set("crypt.secret.format = 'luks1'");
    let mut format = Terminal::start(stack.command("format secret --yes"));
    format.answer(ASKS_NEW, "new\n").answer(AGAIN, "new\n").expect("a LUKS1 header").ends_with(0);
    assert_eq!(stack.read_at("a.img", 0, 8), b"LUKS\xba\xbe\0\x01");
    assert!(!contains(&stack.read("a.img"), b"SKUL\xba\xbe"));
}

#[test]
fn reload_asks_for_a_new_node_and_grows_it_without_asking() {
    let stack = without_key_file(volume("luks1"));
    let whole = stack.read("vblk.toml");
    stack.configure(crate::OTHER_DISK);
    let mut up = Terminal::start(stack.command("up"));
    up.expect("ready");
    stack.write("vblk.toml", whole);
    stack.set(crate::OTHER_DISK);
    let reload = vblk_testkit::Process::spawn(&mut stack.command("reload"));
    up.answer(ASKS, "one\n");
    reload.wait().ok();
    fill(&stack, 1);

    stack.set("crypt.secret.sector_size = 4096\ncrypt.secret.format = 'luks2'");
    assert_says(&stack.run("reload").fails(1), &["made with 512"]);
    stack.unset("crypt.secret.sector_size");
    stack.open("a.img").set_len(40 * MIB as u64).unwrap();
    stack.run("reload").ok();
    assert_eq!(stack.nbd("web.nbd").size(), 38 * MIB);
    assert_filled(&stack, 1);
}
