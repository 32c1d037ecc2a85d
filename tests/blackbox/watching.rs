//! `top`, `trace`, `metrics`, progress bars and advice, on real stacks under real loads.

use std::collections::BTreeMap;

use serde_json::{Value, json};
use vblk_testkit::{
    KIB, Load, MIB, Process, Signal, Stack, Terminal, assert_says, noise, wait_for,
};

use crate::reload::reload;
use crate::{MIRROR, OTHER_DISK, SNAP, VBLK, fill, plain_stack, small, started};

fn traffic(stack: &Stack, name: &str) -> Value {
    let status = stack.call("metrics", json!({})).unwrap();
    status["nodes"].as_array().unwrap().iter().find(|it| it["name"] == name).unwrap()["traffic"]
        .clone()
}

#[test]
fn each_node_counts_what_reaches_it_and_the_counts_outlive_the_router() {
    let stack = started(plain_stack());
    let mut disk = stack.vhost("web.vhost");
    disk.write(0, &noise(1, MIB)).unwrap();
    disk.read(0, MIB).unwrap();
    let counts = || {
        ["web", "secret", "pool", "safe", "a", "b"].map(|name| {
            let it = traffic(&stack, name);
            [&it["read"]["requests"], &it["read"]["bytes"], &it["lease_hits"], &it["lease_misses"]]
                .map(|count| count.as_u64().unwrap())
        })
    };
    let mut expected = counts();
    (0..200).for_each(|at| drop(disk.read(at * 4 * KIB, 4 * KIB).unwrap()));
    for (counts, hits) in expected.iter_mut().zip([0, 200, 200, 200, 0]) {
        *counts = [counts[0] + 200, counts[1] + 200 * 4096, counts[2] + hits, counts[3]];
    }
    let found = counts();
    assert_eq!(found[..4], expected[..4]);
    // Each call for the counts has the mirror read a header from each leg.
    for (found, expected) in found.iter().zip(&expected).skip(4) {
        let extra = [found[0] - expected[0], (found[1] - expected[1]) / 4096];
        assert!(extra.iter().all(|reads| *reads <= 12), "{found:?}, not {expected:?}");
    }
    let timed = |name| {
        let buckets = traffic(&stack, name)["read"]["latency"].take();
        buckets.as_array().unwrap().iter().map(|it| it[1].as_u64().unwrap()).sum::<u64>()
    };
    assert_eq!(timed("web"), 201);
    assert!((1..=201).contains(&timed("secret")));
    stack.kill("router");
    assert_eq!(counts()[0], expected[0]);
}

#[test]
fn top_shows_the_rate_and_the_wait_that_a_limit_makes() {
    let stack = started(small(&[SNAP, OTHER_DISK, "disk.web.iops = 50"]));
    let load = Load::start(stack.vhost("web.vhost"), 1, 8, 2 * MIB);
    load.advance(30);
    let frame: Value = stack.run("top web -n 1 -i 2 --json").ok().parse().unwrap();
    let nodes = frame["nodes"].as_array().unwrap();
    assert_eq!(nodes.iter().map(|it| &it["name"]).collect::<Vec<_>>(), ["a", "pool", "web"]);
    let iops: f64 =
        ["read", "write", "zero"].iter().map(|op| nodes[2][op]["iops"].as_f64().unwrap()).sum();
    assert!(iops > 0.0 && iops < 60.0, "{frame}");
    // A request waits for those ahead of it, each of which is allowed 20 ms.
    assert!(nodes[2]["write"]["p99"].as_u64() > Some(20_000_000), "{frame}");
    assert!(
        nodes[1]["lease_hit_ratio"].is_f64() && nodes[0]["lease_hit_ratio"].is_null(),
        "{frame}"
    );
    assert_says(&stack.run("trace web -s 2").ok(), &["web   limit"]);
    load.finish();
    assert_says(&stack.run("top nothing").fails(2), &["no node nothing"]);
    assert_says(&stack.run("top -i 0").fails(2), &["seconds"]);
}

#[test]
fn top_scrolls_and_leaves_the_terminal_as_it_was() {
    let disks = (0..15).map(|n| format!("file.f{n} = {{ path = 'f{n}', size = '1M' }}\ndisk.d{n} = {{ on = 'f{n}', nbd = 'd{n}' }}\n"));
    let mut stack = started(small(&[&disks.collect::<String>()]));
    let top = || Terminal::start(stack.command("top -i 60"));
    let mut terminal = top();
    terminal.expect("LEASED").expect("scroll");
    assert!(!vblk_testkit::contains(&terminal.screen, b"\nd9 "));
    terminal
        .answer("", &"j\x1b[B".repeat(6))
        .answer("\nd9 ", "q")
        .expect("\x1b[?1049l")
        .ends_with(0);
    top().answer("LEASED", "\x03").ends_with(0);
    top().expect("LEASED").signal(Signal::TERM).ends_with(0);

    let mut terminal = Terminal::start(stack.command("top -i 0.1"));
    terminal.expect("LEASED");
    stack.down();
    terminal.expect("\x1b[?1049l").expect("error").ends_with(1);
}

/// The hops of a request, as in `web(pool(a))`. Asserts that each lies inside the one above.
fn path(hop: &Value) -> String {
    let time = |hop: &Value, key| hop[key].as_u64().unwrap();
    let inner = hop["hops"].as_array().unwrap().iter().map(|inner| {
        assert!(
            time(hop, "start") <= time(inner, "start") && time(inner, "end") <= time(hop, "end"),
            "{hop}"
        );
        path(inner)
    });
    let name = &hop[if hop["place"] == "process" { "place" } else { "node" }];
    format!("{}({})", name.as_str().unwrap(), inner.collect::<Vec<_>>().join(" ")).replace("()", "")
}

/// Traces with these arguments, while `act` is done again and again.
fn trace(stack: &Stack, args: &str, mut act: impl FnMut()) -> Vec<Value> {
    let mut trace = Process::spawn(&mut stack.command(&format!("trace --json {args}")));
    while trace.is_running() {
        act();
    }
    serde_json::from_value(trace.wait().ok().parse::<Value>().unwrap()["requests"].take()).unwrap()
}

#[test]
fn a_trace_has_each_hop_of_each_request_and_finds_the_slow_process() {
    let stack = plain_stack();
    stack.set(OTHER_DISK);
    let stack = started(stack);
    let (mut disk, mut other) = (stack.vhost("web.vhost"), stack.nbd("other.nbd"));
    let mut both = || {
        disk.write(8192, &[1; 4096]).unwrap();
        disk.read(8192, 4096).unwrap();
        other.read(0, 512).unwrap();
    };
    both();
    let requests = trace(&stack, "web -s 2", &mut both);
    let mut paths = BTreeMap::<_, usize>::new();
    for request in &requests {
        assert_eq!(
            [&request["node"], &request["offset"], &request["length"]],
            [&json!("web"), &json!(8192), &json!(4096)]
        );
        // Now and then the mirror wants to hear of a write.
        *paths.entry(path(request).replace("safe(process ", "safe(")).or_default() += 1;
    }
    let (counts, paths): (Vec<_>, Vec<_>) =
        paths.into_iter().map(|(path, count)| (count, path)).unzip();
    assert_eq!(
        paths,
        ["web(secret(pool(safe(a)) process))", "web(secret(process pool(safe(a b))))"]
    );
    assert!(counts[0].abs_diff(counts[1]) <= 1, "a request is missing: {counts:?}");
    assert!(trace(&stack, "-s 2", &mut both).iter().any(|request| path(request) == "other(c)"));

    let crypt = stack.proc("secret");
    let requests = trace(&stack, "web -s 3", || {
        crypt.signal(Signal::STOP);
        disk.submit(0, vblk_testkit::Op::Read(8192, 4096));
        disk.send();
        std::thread::sleep(std::time::Duration::from_millis(200));
        crypt.signal(Signal::CONT);
        disk.complete(&mut Vec::new());
    });
    let call = |request: &Value| {
        let call = &request["hops"][0]["hops"][1];
        call["end"].as_u64().unwrap() - call["start"].as_u64().unwrap()
    };
    assert!(requests.iter().map(call).max() > Some(100_000_000));
}

#[test]
fn a_trace_is_bounded_and_its_file_nests() {
    let stack = started(plain_stack());
    let load = Load::start(stack.vhost("web.vhost"), 1, 32, 8 * MIB);
    let outcome = stack.run(&format!("trace -s 60 -o {}", stack.path("trace.json").display()));
    assert_says(&outcome.stderr, &["ended early"]);
    assert_says(&outcome.ok(), &["web, read: ", "web, write: "]);
    load.finish();
    let file: Value = serde_json::from_slice(&stack.read("trace.json")).unwrap();
    let slices: Vec<_> =
        file["traceEvents"].as_array().unwrap().iter().filter(|it| it["ph"] == "X").collect();
    assert!((20_000..=1 << 15).contains(&slices.len()), "{}", slices.len());
    let mut lanes = BTreeMap::<_, Vec<_>>::new();
    for slice in slices {
        let [start, took] =
            ["ts", "dur"].map(|key| (slice[key].as_f64().unwrap() * 1000.0).round());
        lanes.entry(slice["tid"].as_u64()).or_default().push((start, start + took));
    }
    for lane in lanes.values_mut() {
        lane.sort_by(|a, b| a.0.total_cmp(&b.0).then(b.1.total_cmp(&a.1)));
        let mut open = Vec::new();
        for (start, end) in lane {
            open.retain(|outer| *outer > *start);
            assert!(open.iter().all(|outer| *end <= *outer), "a slice sticks out at {start}");
            open.push(*end);
        }
    }

    for (args, why) in [("trace a", "no [disk.a]"), ("trace -s 61", "60 seconds")] {
        assert_says(&stack.run(args).fails(2), &[why]);
    }
    assert_says(&stack.run("trace -s 0.01 -o /nowhere/x").fails(1), &["/nowhere/x"]);
    for file in ["a.img", "web.key", "vblk.toml"].map(|name| stack.path(name)) {
        let len = || file.metadata().unwrap().len();
        let (before, refusal) = (len(), stack.run(&format!("trace -o {}", file.display())));
        assert_says(&refusal.fails(1), &["something other than a trace"]);
        assert_eq!(len(), before);
    }
    let mut two = Vec::from([(); 2].map(|()| Process::spawn(&mut stack.command("trace -s 60"))));
    let refused = wait_for("a refusal", || two.iter_mut().position(|it| !it.is_running()));
    assert_says(&two.remove(refused).wait().fails(1), &["another trace"]);
    // The other ends with its client, and long before its minute is over.
    drop(two);
    let again = format!("trace web -s 0.01 -o {}", stack.path("trace.json").display());
    assert!((0..200).any(|_| {
        std::thread::sleep(std::time::Duration::from_millis(20));
        stack.run(&again).stderr.contains("no request came")
    }));
    let file: Value = serde_json::from_slice(&stack.read("trace.json")).unwrap();
    assert_eq!(file["traceEvents"], json!([]));
}

#[test]
#[ignore = "needs promtool"]
fn promtool_accepts_the_metrics_of_a_config_with_any_path() {
    let folder = tempfile::TempDir::with_prefix("é \"a\",\\\n").unwrap();
    let mut stack = Stack::new_in(folder.path(), VBLK, crate::BARE);
    stack.set(SNAP);
    stack.up();
    fill(&stack, 1);
    let text = stack.run("metrics").ok();
    let mut promtool = stack.tool("promtool check metrics").spawn();
    promtool.tell(&text);
    promtool.wait().ok();
    let web = r#"/vblk.toml",node="web",kind="disk""#;
    assert_says(&text, &[r#"/é \"a\",\\\n"#, &format!("{web},op=\"write\"}} 2097152\n")]);
    assert_says(
        &text,
        &[&format!("{web},state=\"ok\"}} 1\n"), &format!("{web},op=\"write\",le=\"+Inf\"}} 1\n")],
    );
    assert_eq!(
        stack.node("web")["endpoints"]["vhost_user"],
        stack.path("web.vhost").to_str().unwrap()
    );
}

#[test]
fn a_resync_and_a_scrub_show_how_far_they_are() {
    let mut stack = started(small(&[MIRROR, "mirror.safe.resync_rate = '1M'"]));
    stack.nbd("web.nbd").write(0, &noise(1, 24 * MIB)).unwrap();
    reload(&stack, "file.b.path = 'c.img'");
    let mut terminal = Terminal::start(stack.command("mirror wait safe"));
    terminal.expect("safe: resync █").expect(" left");
    assert_says(&stack.run("status").ok(), &["safe: resync "]);
    assert_says(&stack.run("top -n 1 -i 0.01").ok(), &["safe: resync "]);
    assert_says(&stack.run("metrics").ok(), &[r#"job_name="resync"} 0."#]);
    reload(&stack, "mirror.safe.resync_rate = '1G'");
    terminal.expect("is whole").ends_with(0);
    assert_eq!(stack.node("safe").get("progress"), None);

    stack.set("mirror.safe.resync_rate = '1M'");
    stack.restart();
    let mut terminal = Terminal::start(stack.command("mirror scrub safe"));
    terminal.expect("safe: scrub █");
    stack.kill("safe");
    reload(&stack, "mirror.safe.resync_rate = '1G'");
    terminal.expect("identical").ends_with(0);
    assert_eq!(stack.node("safe").get("progress"), None);
    assert_eq!(stack.run("mirror scrub safe").stderr, "", "there is no bar without a terminal");
}

#[test]
fn status_says_what_to_do_where_the_trouble_begins() {
    let changes = [SNAP, OTHER_DISK, "snap.pool.volumes.web = '64M'\nsnap.pool.when_full = 'fail'"];
    let stack = small(&changes);
    stack.unset("file.c.size");
    let stack = started(stack);
    let advice =
        || stack.run("status").ok().split_once("What to do next:\n").map(|it| it.1.to_owned());
    assert_eq!(advice().unwrap(), "  c: mend the cause above, and run `vblk reload`\n");
    stack.write("c.img", [0; 4096]);
    stack.run("reload").ok();
    assert_eq!(advice(), None);

    let mut disk = stack.nbd("web.nbd");
    disk.write(0, &noise(1, 26 * MIB)).unwrap();
    assert_says(&wait_for("advice", advice), &["  pool: before it is full, delete snapshots"]);
    disk.write(26 * MIB, &noise(1, 8 * MIB)).unwrap_err();
    stack.wait_for_state("pool", "full");
    assert_says(&advice().unwrap(), &["  pool: delete snapshots", "raise the `size`"]);
    reload(&stack, "file.a.size = '128M'");
    wait_for("no more advice", || advice().is_none().then_some(()));
}

#[test]
fn metrics_have_each_volumes_space_and_the_last_scrub_and_say_when_the_stack_is_down() {
    let mut stack = started(plain_stack());
    let value = |stack: &Stack, start: &str| {
        let text = stack.run("metrics").ok();
        let line = text.lines().find(|line| line.starts_with(&format!("vblk_{start}{{")));
        line.map(|line| line.rsplit(' ').next().unwrap().parse::<usize>().unwrap())
    };
    fill(&stack, 1);
    assert_eq!(value(&stack, "up"), Some(1));
    assert_eq!(value(&stack, "volume_size_bytes"), Some(32 * MIB));
    assert_eq!(value(&stack, "volume_mapped_bytes"), Some(2 * MIB));
    assert_eq!(value(&stack, "scrub_damaged_bytes"), None);

    stack.write_at("b.img", 60 * MIB, b"rot");
    stack.run("mirror scrub safe").fails(1);
    assert_eq!(value(&stack, "scrub_damaged_bytes"), Some(4 * KIB));
    stack.down();
    assert_eq!([value(&stack, "up"), value(&stack, "node_state")], [Some(0), None]);
    stack.up();
    assert_eq!(value(&stack, "scrub_damaged_bytes"), Some(4 * KIB));
}
