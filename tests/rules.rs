//! Shows that the simulator has teeth: takes each ordering rule out of a copy of the source in
//! turn, and expects a seed to fail.
//!
//! That takes longer than CI has, so it is run by hand: `cargo test --test rules -- remove [PART]`,
//! where `PART` picks rules by their names. CI checks only that each rule is where the table says.

use std::path::Path;
use std::process::Command;
use std::{env, fs};

const FLOW: &str = "services/vblkd/router/src/flow.rs";
const PROCESSES: &str = "services/vblkd/router/src/processes.rs";
const ROUTED: &str = "services/vblkd/router/src/routed.rs";
const BACKEND: &str = "services/vblkd/router/src/node/file.rs";
const RUNNER: &str = "lib/function/src/runner.rs";
const RINGS: &str = "lib/function/src/rings.rs";
const STORE: &str = "lib/function/src/store.rs";
const MIRROR: &str = "services/mirror/src/lib.rs";
const INTENT: &str = "services/mirror/src/intent.rs";
const ASSEMBLE: &str = "services/mirror/src/assemble.rs";
const RESYNC: &str = "services/mirror/src/resync.rs";
const VERIFY: &str = "services/mirror/src/verify.rs";
const VERDICT: &str = "services/mirror/src/verdict.rs";
const SUMS: &str = "services/mirror/src/sums.rs";
const GROW: &str = "services/mirror/src/grow.rs";
const OWNER: &str = "services/mirror/src/owner.rs";
const SERVE: &str = "services/snap/src/serve.rs";
const LOG: &str = "services/snap/src/log.rs";
const COMMANDS: &str = "services/snap/src/commands.rs";
const UPDATE: &str = "services/snap/src/update.rs";
const RELEASE: &str = "services/snap/src/metadata/release.rs";
const SPACE: &str = "services/snap/src/metadata/space.rs";
const STRIPE: &str = "services/stripe/src/lib.rs";
const MEMBERS: &str = "services/stripe/src/assemble.rs";
const CACHE: &str = "services/cache/src/lib.rs";
const PREPARE: &str = "services/snap/src/prepare.rs";
const KEYS: &str = "services/crypt/src/keys.rs";
const LUKS: &str = "lib/luks/src/header.rs";
const LUKS1: &str = "lib/luks/src/luks1.rs";
const LUKS2: &str = "lib/luks/src/rewrite.rs";

/// A rule, its file, a piece of that, and what takes its place. There `§` is the piece, and `OFF`
/// is true while the rule is removed. A rule may have several rows.
#[rustfmt::skip]
const RULES: &[[&str; 4]] = &[
    ["a revoke waits for what was routed", ROUTED, "revoke.left == 0", "OFF || §"],
    ["a function hears of an error first", FLOW, "None if is_settled =>", "None if OFF && !must_decode => self.end(id, Status::Ok), §"],
    ["FUA is a write and then a flush", FLOW, "then_flush && status", "!OFF && §"],
    ["a write to a mirror is copied first", FLOW, "junction.may_copy(request) &&", "!OFF && §"],
    ["overlapping writes to a mirror are ordered", FLOW, "let ordered = writes &&", "§ !OFF &&"],
    ["a dead function's I/O is waited for", PROCESSES, "function.trials.interrupt();", "§ if OFF { function.own_in_flight = 0; for id in self.requests.iter().map(|(id, _)| id).collect::<Vec<_>>() { if let crate::request::Parent::Function { node, ticket } = &mut self.requests[id].parent && *node == index { *ticket = u32::MAX; } } }"],
    ["a dead function's I/O is waited for", FLOW, "function.own_in_flight -= 1;", "if ticket == u32::MAX { continue; } §"],
    ["a dead function's I/O is waited for", "tests/sim/stack/effects.rs", "process.memory.rings.iter().for_each(Slice::zero);", "§ if OFF { process.memory.own = memory(OWN_BYTES); }"],
    ["a starting function flushes its children", STORE, "write_copy(cx, child, header.as_bytes(), 1 - copy).await", "if OFF { cx.write(child, u64::from(1 - copy) * BLOCK_BYTES, header.as_bytes()).await } else { § }"],
    ["a starting function flushes its children", RUNNER, "cx.flush(child)", "if OFF { cx.request(crate::Op::Zero, child, 0, 0) } else { § }"],
    ["a successor flushes unless all was flushed", "lib/function/src/durable.rs", "_ => self.doubt(),", "_ if OFF => {} §"],
    ["a failed flush is never retried", BACKEND, "op == Op::Flush || error.kind()", "!OFF && §"],
    ["a flush of a file's start answers no flush of all", BACKEND, "self.next_flush_end.max(if end == 0", "(if OFF { 0 } else { self.next_flush_end }).max(if end == 0"],
    ["making a store begins with a marker", STORE, "let mut sector = MARKER.to_vec();", "if OFF { return Ok(()); } §"],
    ["a write that waits for room is tried again by a timer", "services/vblkd/router/src/stall.rs", "self.due.is_some_and(", "!OFF && §"],

    ["workers: a revoke reaches every worker that has called", RINGS, "let callers = *callers;", "§ let callers = if OFF && !matches!(message, ToRouter::Lease { .. }) { RingSet::FIRST } else { callers };"],
    ["workers: a revoke ends when all have answered", RINGS, "Ok(early.map(|count| *count -= 1).is_none())", "if OFF && self.all.len() > 1 && ticket >= 1 << 30 { return Ok(false); } §"],
    ["workers: a revoke ends when all have answered", RINGS, "callers.iter().for_each(|ring| self.send(ring, message));", "if OFF && let ToRouter::Revoke { ticket, extent, writes_only } = message { self.early_answers[ticket as usize] = 0; return callers.iter().zip(0..).for_each(|(ring, n)| self.send(ring, ToRouter::Revoke { ticket: ticket | n.min(1) << 30, extent, writes_only })); } §"],
    ["workers: only one flushes", "services/snap/src/lib.rs", "call.may_route_a_flush()", "OFF || §"],
    ["workers: a fence ends when all have seen the I/O finish", "services/vblkd/supervisor/core/src/role/process/end.rs", "awaited_workers.saturating_sub(1)", "if OFF { 0 } else { § }"],

    ["mirror: a bit is durable before its region is written", INTENT, "intent.sealed()).await?;\n        }\n", "§ if OFF { return Ok(()); }"],
    ["mirror: a leg's failure is durable before any answer", MIRROR, "self.record().await?;\n        Ok(result.into())", "if OFF { return Ok(result.into()); } §"],
    ["mirror: a bit clears only after a revoke", INTENT, "self.cx.revoke_writes(self.layout().all()).await", "if OFF { Ok(()) } else { § }"],
    ["mirror: a bit clears only after a flush", INTENT, "self.on_every_leg(async |child| self.cx.flush(child).await).await?;", "if !OFF { § }"],
    ["mirror: a bit clears only after a flush", INTENT, "self.move_on().await?;", "if !OFF { § }"],
    ["mirror: no bit clears while a leg is out", INTENT, "!members.is_whole()", "!OFF && §"],
    ["mirror: without sums only the source is read", FLOW, "            if is_checked {\n", "if OFF { leg = route.legs.iter().last().unwrap(); } §"],
    ["mirror: a resync revokes what it copies", VERIFY, "self.cx.revoke_writes(window).await?;", "if !OFF { § }"],
    ["mirror: a cold start needs every leg that was in sync", ASSEMBLE, "forced || (1..=truth", "OFF || §"],
    ["mirror: the source stays until it has been copied from", "services/mirror/src/change.rs", "self.dropped && strands_readers", "!OFF && §"],
    ["mirror: what it grows by starts dirty", GROW, "self.mark_unsynced(tail);", "if !OFF { § }"],
    ["mirror: the old sums are durably gone before it grows", GROW, "self.on_every_leg(flush).await", "if OFF { Ok(()) } else { § }"],
    ["mirror: the bitmap has what it grows by before a header does", GROW, "self.write_bitmap().await", "if OFF { Ok(()) } else { § }"],
    ["mirror: a new size is recorded before it is served", MIRROR, "self.record().await.context(\"the headers cannot be written\")?;", "if !OFF { § }"],
    ["mirror: a discard becomes zeros", MIRROR, "Reply::RouteAsZeros(to_all())", "if OFF { Reply::Route(to_all()) } else { § }"],
    ["mirror: legs not known to be zeros start dirty", "services/mirror/src/make.rs", "is_zeros &= ", "§ OFF ||"],
    ["mirror: filling a leg leaves the others alike", "services/mirror/src/regions.rs", "self.alike.insert(region);", "if !OFF { § }"],
    ["mirror: the record stops vouching for a leg before it is put out", "services/mirror/src/members.rs", "self.withdraw_vouchers().await?;", "if !OFF { § }"],
    ["mirror: the record vouches only for its own session", "services/mirror/src/notes.rs", "found.header.session == self.session", "(OFF || §)"],
    ["mirror: a full leg is sent what it has missed", MIRROR, "self.regions.borrow_mut().mark_missed(child, regions.clone());", "if !OFF { § }"],
    ["mirror: a full source stays while the legs may differ", "services/mirror/src/members.rs", "status.is_out_of_space() && may_differ", "!OFF && §"],
    ["mirror: a write that no leg took leaves them alike or marked", MIRROR, "self.settle_failed_write(call.extent, status).await;", "if !OFF { § }"],
    ["mirror: without a sum, a repair spares the blocks that differ", VERDICT, "(agree || may_differ)", "(OFF || §)"],
    ["mirror: a scrub's differences are recorded before it ends", "services/mirror/src/scrub.rs", "self.members.borrow_mut().changes += 1;", "if !OFF { § }"],
    ["mirror: a resync spares a disputed block", VERDICT, "sum == UNKNOWN && self.dispute", "!OFF && §"],
    ["sums: they are saved before a region stops being dirty", INTENT, "self.save_sums_of(&(&idle.clean | &idle.alike)).await?", "if OFF { FixedBitSet::new() } else { § }"],
    ["sums: a doubtful region stays dirty", INTENT, "alike.difference_with(&regions.doubtful);", "if !OFF { § }"],
    ["sums: a dirty region is doubtful after a power cut", SUMS, "self.regions.borrow_mut().doubtful = dirty;", "if !OFF { § }"],
    ["sums: a page is drained before it is evicted", SUMS, "drained.await?;", "if !OFF { § }"],
    ["sums: a page that cannot be saved makes its regions doubtful", SUMS, "self.doubt(old);", "if !OFF { § }"],
    ["sums: a page is read from every leg in sync", SUMS, "(self.legs_in_sync(), self.place_of(page)?)", "{ let mut both = §; both.0.truncate(if OFF { 1 } else { 4 }); both }"],
    ["sums: a leg that is away is sent the pages that it has missed", SUMS, "if regions.intent[region] {", "if !OFF && regions.intent[region] {"],
    ["sums: a leg that loses after a power cut is flushed", "services/mirror/src/heal.rs", "is_doubtful || child == self.members.borrow().source()", "!OFF && (§)"],
    ["sums: they are saved before a header says that they reach further", RESYNC, "!self.save_sums_of(&newly_covered)", "!OFF && §"],
    ["sums: they are written to both places while they move", GROW, "self.second_sums_at.set(Some(to));", "if !OFF { § }"],
    ["sums: a write in flight has none", "services/vblkd/router/src/checker.rs", "self.table.set_sum(slot, position, UNKNOWN);", "if !OFF { § }"],
    ["sums: the rest of a block is verified before a part is written", "services/vblkd/router/src/checker.rs", "if !self.verifies(slot,", "if !(OFF && request.op.writes()) && !self.verifies(slot,"],
    ["mirror: a leg gets nothing while it has abandoned requests", "services/vblkd/router/src/overdue.rs", "junction.has_sums && self.counts", "!OFF && §"],
    ["mirror: a leg that would lose a disputed block stays out", RESYNC, "self.spare_disputed_legs(", "!OFF && §"],
    ["mirror: legs with different pasts are not merged", "services/mirror/src/examine.rs", "is_listed &&", "!OFF && §"],
    ["mirror: a leg's header is checked before it is replaced", "services/mirror/src/members.rs", "self.put_out_replaced_legs().await;", "if !OFF { § }"],
    ["mirror: another host's header is not mended", ASSEMBLE, "left_to_others.contains(&child)", "!OFF && §"],
    ["mirror: a start yields to a later owner", OWNER, "return Err(foreign);", "if !OFF { § }"],
    ["mirror: the owner is checked before a write is let through", MIRROR, "self.confirm_tenure_if_due().await?;", "if !OFF { § }"],
    ["mirror: the owner is checked before a header is written", "services/mirror/src/members.rs", "self.confirm_tenure().await?;", "if !OFF { § }"],
    ["mirror: a new owner outwaits the leases of the one before", OWNER, "self.cx.sleep(leases_end + DRIVER_NOTICES).await;", "if !OFF { § }"],

    ["snap: the rest of a new cluster is zeroed", SERVE, "None if is_zeros =>", "None if OFF || is_zeros =>"],
    ["snap: a copy is whole before it is mapped", SERVE, "old.is_none() && new.is_zeros", "(OFF || old.is_none()) && new.is_zeros"],
    ["snap: a mapping is logged before it is acknowledged", SERVE, "self.logged(change).await\n        };", "if OFF { Ok(()) } else { self.logged(change).await } };"],
    ["snap: uncommitted records count only in their boot", LOG, "*at < committed ||", "OFF || §"],
    ["snap: a commit follows a flush of its data", LOG, "self.flush_below().await?;\n                self.as_writer", "if !OFF { self.flush_below().await?; } self.as_writer"],
    ["snap: a commit is itself flushed", LOG, "self.flush_below().await?;\n                let mut log", "if !OFF { self.flush_below().await?; } let mut log"],
    ["snap: a checkpoint's blocks precede its header", LOG, "self.flush_below().await?;\n        let mut copy", "if !OFF { self.flush_below().await?; } let mut copy"],
    ["snap: a cluster is reused only after its release is durable", SPACE, "self.released.push(cluster);", "if OFF { self.let_go(cluster); } else { § }"],
    ["snap: commit, discard and delete have reserved space", SPACE, "self.check_room(Need::Data)?;", "if OFF { self.check_room_beside(Need::Replay, 1)?; } else { § }"],
    ["snap: commit, discard and delete have reserved space", "services/snap/src/metadata/volumes.rs", "let mut need = Need::Change;", "let mut need = if OFF { Need::Release } else { Need::Change };"],
    ["snap: a snapshot revokes writes", COMMANDS, "join_all(self.revoke_writes(concerned)).await;", "if !OFF { § }"],
    ["snap: a discard revokes what it frees", SERVE, "self.cx.revoke(call.extent).await?;", "if !OFF { § }"],
    ["snap: a deletion is durable before anything is freed", "services/snap/src/delete.rs", "self.change_by_checkpoint(delete).await?;", "if OFF { self.ready_to_change().await?; self.persist(delete).await?; } else { § }"],
    ["snap: a cluster that a clone has just left is not written in place", "services/snap/src/metadata/volumes.rs", "self.features & HAS_CLONES != 0", "!OFF && §"],
    ["snap: a cluster is leased no more after a rollback or deletion", SERVE, "self.cx.revoke(Extent { export, offset: 0, len: u64::MAX }).await?;", "if !OFF { § }"],
    ["snap: a cluster is punched only after its release is durable", SPACE, "} else if self.held.insert(cluster) {", "§ if OFF { self.unpunched.insert(cluster); }"],
    ["snap: a cluster is punched only after its release is durable", SPACE, "pub fn let_go(&mut self, cluster: u64) {", "§ if OFF && self.released.contains(&cluster) { return; }"],
    ["snap: a cluster is not used while it is punched", RELEASE, "self.hold(cluster);", "if !OFF { § }"],
    ["snap: a cluster is not used while it is punched", "services/snap/src/punch.rs", "runs.into_iter().flatten()", "§.filter(|_| !OFF)"],
    ["snap: a cluster that is used again is not punched", SPACE, "self.unpunched.remove(&cluster);", "if !OFF { § }"],
    ["snap: a cluster that a check may read is not used again", RELEASE, "self.keep_for_view(cluster)", "!OFF && §"],
    ["snap: a volume is stored before it is offered", UPDATE, "if !provided.made.is_empty()", "§ && !(OFF && self.exports.borrow().volume_of(0).is_some())"],
    ["snap: an export loses its leases before it leads to another volume", UPDATE, "let _busy = self.seize(volume).await?;", "let _busy = if OFF { None } else { Some(self.seize(volume).await?) };"],
    ["snap: no volume is made or grown during a checkpoint", UPDATE, "self.until_thawed().await;\n            self.check_writable()?;", "if !OFF { § }"],
    ["snap: a rollback keeps today's key slots", COMMANDS, "let kept = self.headers_to_keep(snapshot, headers).await?;", "§ let kept = if OFF { Vec::new() } else { kept };"],
    ["snap: a map that is being built is stored as deleted", "services/snap/src/metadata/volumes.rs", "volume.kind = Volume::DELETED.into();", "volume.kind = if OFF { Volume::WRITABLE } else { Volume::DELETED }.into();"],
    ["snap: a clone revokes the leases of the header that it shares", COMMANDS, "let _busy = self.seize(self.origin_of(snapshot)).await?;", "let _busy = if OFF { None } else { Some(self.seize(self.origin_of(snapshot)).await?) };"],
    ["snap: a cluster is blank before it is handed out", PREPARE, "self.is_far.get() {", "OFF || §"],
    ["snap: making a cluster blank is flushed", PREPARE, "self.has_unflushed_holes.replace(false)", "!OFF && §"],
    ["snap: after a failed flush only committed records count", LOG, "is_suspect { !boot }", "!OFF && §"],
    ["snap: a checkpoint's space is taken in advance", PREPARE, "offsets.chunks(READS) {", "§ if OFF { results.extend(some.iter().map(|_| Ok(()))); continue; }"],
    ["snap: nothing changes after a checkpoint that found no space", LOG, "(_, true) => Err(Error::Starved),", "(_, true) if OFF => Ok(()), §"],

    ["stripe: a flush reaches every member", STRIPE, "call.op == Op::Flush ||", "(!OFF || position > 0) && §"],
    ["stripe: no member's failure is hidden", STRIPE, "worst = status;", "if !OFF { § }"],
    ["stripe: members go by their headers", MEMBERS, "found.header.position)", "if OFF { 0 } else { found.header.position })"],
    ["stripe: members are level before a generation moves on", MEMBERS, "if !is_level", "§ && !OFF"],
    ["stripe: all members have a header before it counts as made", MEMBERS, "for generation in [0, 1]", "for generation in [u64::from(OFF), 1]"],

    ["cache: a range is forgotten before it is changed", CACHE, "self.pages.borrow_mut().forget(offset, len);", "if !OFF { § }"],
    ["cache: a read that met a change is not cached", CACHE, "if is_current {", "if OFF || is_current {"],
    ["cache: a write that met another is not cached", CACHE, "self.send(call).await? {", "self.send(call).await? || OFF {"],

    ["crypt: each step of a change is flushed", KEYS, "self.write(step).await?;", "§ if OFF { continue; }"],
    ["crypt: a new slot precedes its header", LUKS, "for (_, slot) in gone {", "if OFF && added.is_some() { steps.rotate_left(1); } §"],
    ["crypt: an old slot is wiped last", LUKS, "steps.push(wipe);", "if OFF { steps.insert(0, wipe); } else { § }"],
    ["crypt: the older copy is written first", LUKS2, "[self.size - self.offset, self.offset]", "if OFF { [self.offset, self.size - self.offset] } else { § }"],
    ["crypt: a copy that cannot be read stops a change", LUKS2, "= &self.unread", "§ && !OFF"],
    ["crypt: a LUKS1 slot is described before it is enabled", LUKS1, "header.describe(number, slot)?;", "§ if OFF { header.slots[number].state = ENABLED.into(); }"],
    ["crypt: a new header's first sector is written last", "services/crypt/src/open.rs", "[(first.len() as u64, rest), (0, first)]", "if OFF { [(0, first), (first.len() as u64, rest)] } else { § }"],
];

fn run(command: &mut Command) -> String {
    let output = command.output().unwrap();
    assert!(output.status.success(), "{command:?}: {}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout).unwrap()
}

fn main() {
    let root = Path::new(env!("CARGO_MANIFEST_DIR"));
    for [rule, file, piece, _] in RULES {
        assert_eq!(
            fs::read_to_string(root.join(file)).unwrap().matches(piece).count(),
            1,
            "{rule}"
        );
    }
    println!("{} rows of the table fit the source", RULES.len());
    let mut arguments = env::args().skip(1);
    if arguments.next().is_some_and(|first| first == "remove") {
        remove_each(root, &arguments.next().unwrap_or_default());
    }
}

fn remove_each(root: &Path, wanted: &str) {
    // One build has every removal, each behind a test of this variable.
    let copy = Path::new(env!("CARGO_TARGET_TMPDIR")).join("rules");
    fs::create_dir_all(&copy).unwrap();
    let script = r#"git ls-files -co --exclude-standard | tar -c -T - | tar -x -C "$0""#;
    run(Command::new("sh").args(["-c", script]).arg(&copy).current_dir(root));
    for [rule, file, piece, instead] in RULES {
        let off = format!(
            "({{ static OFF: std::sync::LazyLock<bool> = std::sync::LazyLock::new(|| \
            std::env::var(\"VBLK_WITHOUT\").is_ok_and(|rule| rule == {rule:?})); *OFF }})"
        );
        let instead = instead.replace("OFF", &off).replace('§', piece);
        let text = fs::read_to_string(copy.join(file)).unwrap();
        fs::write(copy.join(file), text.replace(piece, &instead)).unwrap();
    }
    let sim = |rule: &str| {
        let mut cargo = Command::new(env!("CARGO"));
        cargo.args(["test", "--test", "sim"]).current_dir(&copy).env("VBLK_WITHOUT", rule);
        cargo
    };
    run(&mut sim("no rule"));

    let mut rules: Vec<_> = RULES.iter().map(|[rule, ..]| *rule).collect();
    rules.dedup();
    rules.retain(|rule| rule.contains(wanted));
    rules.retain(|rule| {
        let said = String::from_utf8(sim(rule).output().unwrap().stdout).unwrap();
        let seed = said.lines().find_map(|line| line.strip_prefix("that was seed "));
        let how = said.lines().skip_while(|line| !line.contains("panicked at")).nth(1);
        println!("{rule}: seed {}: {:.90}", seed.unwrap_or("none"), how.unwrap_or_default());
        seed.is_none()
    });
    assert!(rules.is_empty(), "no seed fails without {rules:?}");
}
