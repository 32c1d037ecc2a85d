//! Isolation is free on the hot path, and idling costs nothing. Both are counted, in calls and in
//! what the scheduler charges, so a busy machine does not change the result.

use std::collections::BTreeMap;
use std::thread::sleep;
use std::time::{Duration, Instant};

use vblk_testkit::{Activity, KIB, Load, MIB, Proc, Stack, noise, wait_until};

use crate::{FUNCTIONS, plain_stack, started};

#[test]
fn a_warm_request_calls_crypt_once_and_no_function_that_only_maps() {
    const SPAN: usize = 8 * MIB;
    let stack = started(plain_stack());
    let (mut vhost, mut nbd) = (stack.vhost("web.vhost"), stack.nbd("web.nbd"));
    let calls = || FUNCTIONS.map(|name| stack.calls(name));
    vhost.write(0, &noise(1, SPAN)).unwrap();
    vhost.read(0, SPAN).unwrap();
    let [crypt, snap, mirror] = calls();
    assert!(snap > 0 && mirror > 0, "cold requests are not counted");

    let offsets = || (0..500).map(|index| index * 37 * 4 * KIB % SPAN);
    for offset in offsets() {
        vhost.read(offset, 4 * KIB).unwrap();
        nbd.read(offset, 4 * KIB).unwrap();
    }
    assert_eq!(calls(), [crypt + 1000, snap, mirror]);

    offsets().for_each(|offset| vhost.write(offset, &[1; 4 * KIB]).unwrap());
    // The mirror takes its write leases back now and then, to see which regions are still in use.
    assert_eq!(calls()[..2], [crypt + 1500, snap]);
}

/// Whether a leg's write-intent bitmap has no bit set. Asking the stack would wake it.
fn bitmap_is_clear(stack: &Stack) -> bool {
    stack.read_at("a.img", 8 * KIB, 4 * KIB)[64..].iter().all(|byte| *byte == 0)
}

type Sample = BTreeMap<Proc, Activity>;

/// What each thread that ran between two samples cost.
fn spent(before: &Sample, after: &Sample) -> Vec<Activity> {
    let threads = after.iter().map(|(thread, now)| match before.get(thread) {
        Some(then) => Activity {
            cpu: now.cpu - then.cpu,
            switches: now.switches - then.switches,
            ..now.clone()
        },
        None => now.clone(),
    });
    threads.filter(|it| it.switches > 0 || !it.cpu.is_zero()).collect()
}

#[test]
fn an_idle_stack_uses_under_a_500th_of_a_core_and_then_never_wakes() {
    /// Longer than any timer in the stack.
    const WINDOW: Duration = Duration::from_secs(6);
    let mut stack = started(plain_stack());
    let mut processes = vec![Proc(stack.supervisor().pid()), stack.proc("router")];
    processes.extend(FUNCTIONS.map(|name| stack.proc(name)));
    let sample = || processes.iter().flat_map(|process| process.activity()).collect::<Sample>();

    let before_burst = sample();
    let load = Load::start(stack.vhost("web.vhost"), 1, 32, 8 * MIB);
    load.advance(2000);
    let ((mut vhost, _), mut nbd) = (load.finish(), stack.nbd("web.nbd"));
    nbd.write(0, &noise(2, MIB)).unwrap();
    vhost.flush().unwrap();
    let (start, after_burst) = (Instant::now(), sample());
    assert!(spent(&before_burst, &after_burst).len() >= 4, "the kernel keeps no statistics");
    assert!(!bitmap_is_clear(&stack));

    wait_until("the mirror to clear its bitmap", || bitmap_is_clear(&stack));
    // The flush of that bitmap, and of the other leg's, may still be under way.
    sleep(Duration::from_millis(500));
    let mut ours = Vec::new();
    for _attempt in 0..3 {
        let before = sample();
        sleep(WINDOW);
        ours = spent(&before, &sample());
        // The kernel keeps an io_uring's last worker, and wakes it on a timer of its own.
        ours.retain(|thread| !thread.name.starts_with("iou-wrk"));
        if ours.is_empty() {
            break;
        }
    }
    let cpu: Duration = spent(&after_burst, &sample()).iter().map(|it| it.cpu).sum();
    let percent = 100.0 * cpu.div_duration_f64(start.elapsed());
    eprintln!("idle for {:.1?}: {cpu:.1?} of CPU, {percent:.4}% of a core", start.elapsed());
    assert!(percent < 0.2);
    assert_eq!(ours, [], "threads that ran in {WINDOW:?} without work");
    // It was asleep, not dead.
    assert!(vhost.read(0, MIB).unwrap() == nbd.read(0, MIB).unwrap());
}
