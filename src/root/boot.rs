//! Opens the root from the initfs. There is no shell yet, so every failure is explained on the
//! console, and then it all starts again.

use std::convert::Infallible;
use std::fs::{self, File};
use std::os::unix::fs::FileExt;

use anyhow::{Context as _, ensure};
use serde_json::json;
use vblk_config::Config;
use vblk_nvmed::Identity;
use vblk_os::pci::host;
use vblk_supervisor::{self as supervisor, Job, Passphrase, ROOT_SCHEME, control};

use super::console::Console;
use super::{ABOVE_THE_POOL, CONFIG, OF_THE_MARKER, OF_THE_ROOT, Pool, whole_copy_at};
use crate::client::Call;
use crate::mirror::quietly;

/// Where a RedoxFS has its UUID.
const UUID_OFFSET: u64 = 16;

/// A partition that is a leg of the root's mirror.
struct Leg {
    pci: String,
    /// Its drive's model and serial number.
    label: String,
    /// As in `1p4`.
    export: String,
    /// Whether it has all of the root, as of some time.
    is_whole: bool,
}

/// A leg is the partition that follows a copy of the file system that the machine has booted from.
fn legs_of_drive(pci: &str, uuid: &str) -> anyhow::Result<Vec<Leg>> {
    let scheme = host::scheme_of(pci).context("it has no driver")?;
    let identity: Identity = serde_json::from_slice(&fs::read(scheme.join("identify"))?)?;
    let label =
        format!("{} {} at {pci}", identity.model, identity.serial).replace(char::is_control, " ");
    let mut legs = Vec::new();
    for namespace in &identity.namespaces {
        for (boot, leg) in namespace.partitions.iter().skip(1).enumerate() {
            let mut found = [0; 16];
            let open = |index: usize| File::open(scheme.join(format!("{}p{index}", namespace.id)));
            if open(boot).and_then(|it| it.read_exact_at(&mut found, UUID_OFFSET)).is_ok()
                && format!("{:032x}", u128::from_be_bytes(found)) == uuid.replace('-', "")
            {
                let export = format!("{}p{}", namespace.id, leg.number);
                let is_whole = whole_copy_at(&open(boot + 1)?, 0).is_some();
                legs.push(Leg { pci: pci.into(), label: label.clone(), export, is_whole });
            }
        }
    }
    Ok(legs)
}

fn find_legs(uuid: &str) -> Vec<Leg> {
    let legs = host::list().into_iter().flat_map(|drive| {
        let legs = legs_of_drive(&drive.pci, uuid);
        legs.inspect_err(|why| log::warn!("the drive at {} cannot be read: {why:#}", drive.pci))
            .unwrap_or_default()
    });
    legs.collect()
}

fn write_config(legs: &[Leg]) -> anyhow::Result<Config> {
    let mut text = format!("# Written at each boot.\nrun_dir = \"/scheme/{ROOT_SCHEME}\"\n");
    let (mut drives, mut on) = (Vec::new(), Vec::new());
    for Leg { pci, export, .. } in legs {
        if drives.last() != Some(&pci) {
            drives.push(pci);
            text += &format!("\n[nvme.drive{}]\npci = \"{pci}\"\n", drives.len());
        }
        on.push(format!("drive{}/{export}", drives.len()));
    }
    // A mirror would take a leg that is left out of its config for one that has been dropped for good.
    if legs.len() == 1 {
        text += "\n[file.missing]\npath = \"the-other-drive\"\n";
        on.push("missing".into());
    }
    text += &format!(
        "\n[mirror.drives]\non = {on:?}\n\n[snap.pool]\non = \"drives\"\n{ABOVE_THE_POOL}"
    );
    fs::write(CONFIG, text).with_context(|| format!("{CONFIG} cannot be written"))?;
    Ok(Config::load(CONFIG.as_ref(), vblk_kinds::ALL)?)
}

/// Starts a node and those below it, for just as long as `talk` calls them.
fn with_node<T: Send>(
    config: &Config,
    kind: &str,
    name: &str,
    talk: impl FnOnce(Call) -> anyhow::Result<T> + Send,
) -> anyhow::Result<T> {
    let node = control::find(config, name, kind)?;
    supervisor::open_for(
        |server| talk(&|method, params| Ok(server.call(method, &params)?)),
        |server| supervisor::run_bare(config.clone(), Job::Ask { node, key: None, server }, None),
    )
}

/// Asks which drive to go on from, when the mirror cannot tell. One that has only part of the root
/// is never offered: once forced, it would be copied over the drive that has the rest.
fn choose_leg(legs: &[Leg], console: &mut Console) -> anyhow::Result<Option<usize>> {
    for (leg, number) in legs.iter().zip(1..) {
        let has = if leg.is_whole { "a whole copy" } else { "only part, or nothing," };
        log::info!("{number}: {} has {has} of the root.", leg.label);
    }
    ensure!(
        legs.iter().any(|leg| leg.is_whole),
        "no drive has a whole copy of the root; attach the one that was being copied from"
    );
    let (chosen, question) = if let [Leg { label, .. }] = legs {
        let question = format!(
            "One of the root's drives is missing, and it may have newer data than {label}. Going on \
             discards whatever only the missing drive has. Type yes to go on without it:"
        );
        (0, question)
    } else {
        let answer = console.ask(
            "The root's drives disagree, or one is new. To see what a whole copy holds, boot that \
             drive alone. Type the number of the one to keep:",
        )?;
        let index = answer.parse::<usize>().ok().and_then(|it| it.checked_sub(1));
        let Some(index) = index.filter(|it| legs.get(*it).is_some_and(|leg| leg.is_whole)) else {
            return Ok(None);
        };
        let label = &legs[index].label;
        (
            index,
            format!(
                "What only the other drive has is then lost. Type yes to copy {label} over it:"
            ),
        )
    };
    Ok(console.ask(&question)?.eq_ignore_ascii_case("yes").then_some(chosen))
}

fn go_on_from(config: &Config, leg: usize) -> anyhow::Result<()> {
    let mirror = control::find(config, "drives", "mirror")?;
    let job = || Job::Force { mirror, leg: config.edge_name(config.nodes[mirror].on[leg]) };
    let force = || supervisor::run_bare(config.clone(), job(), None);
    quietly(force).or_else(|_| force())
}

fn roll_back(call: Call, name: &str) -> anyhow::Result<()> {
    call("snap.rollback", json!({"snapshot": format!("{OF_THE_ROOT}{name}")}))?;
    // The log may be off.
    eprintln!("The root has been rolled back to {name}.");
    Ok(())
}

/// Returns the root's snapshots. A power cut before the mark is gone only repeats the rollback.
fn roll_back_if_marked(call: Call) -> anyhow::Result<Vec<String>> {
    let pool = Pool::list(call)?;
    for name in pool.names_after(OF_THE_MARKER) {
        match pool.snapshots().contains(&name) {
            true => roll_back(call, name)?,
            false => eprintln!("The root is not rolled back to {name}, which has been deleted."),
        }
    }
    pool.unmark(call)?;
    Ok(pool.snapshots().into_iter().map(Into::into).collect())
}

/// For a system that an upgrade has left unable to run `vblk root rollback`.
fn offer_rollback(
    config: &Config,
    snapshots: &[String],
    console: &mut Console,
) -> anyhow::Result<()> {
    let name = console.ask(&format!(
        "The root's snapshots are: {}. Type one's name to discard all that has been written since, \
         or nothing to go back:",
        snapshots.join(", ")
    ))?;
    if snapshots.contains(&name) {
        quietly(|| with_node(config, "snap", "pool", |call| roll_back(call, &name)))?;
    } else if !name.is_empty() {
        log::info!("There is no such snapshot.");
    }
    Ok(())
}

/// Returns only if the root does not open.
fn open(uuid: &str, console: &mut Console) -> anyhow::Result<Infallible> {
    let legs = find_legs(uuid);
    ensure!(
        !legs.is_empty(),
        "no NVMe drive has a partition after the RedoxFS {uuid}, which was booted from"
    );
    let config = write_config(&legs)?;
    let open_pool = || with_node(&config, "snap", "pool", roll_back_if_marked);
    // The stack's own advice is for a user who has a shell, so it is shown only as a last resort.
    let snapshots = quietly(open_pool).or_else(|_| {
        if quietly(|| with_node(&config, "mirror", "drives", |_| Ok(()))).is_err() {
            let chosen = choose_leg(&legs, console)?;
            go_on_from(
                &config,
                chosen.context("no whole copy was chosen, and nothing was changed")?,
            )?;
        }
        quietly(open_pool).or_else(|_| open_pool()).context("its pool does not open")
    })?;
    if let [Leg { label, .. }] = &legs[..] {
        log::warn!("the root has only one drive: {label}");
    }
    let hint = if snapshots.is_empty() { "" } else { " (or only Enter, to roll back)" };
    loop {
        let typed = console.ask_secret(&format!("Passphrase for the root{hint}:"))?;
        if !typed.is_empty() {
            log::info!("Unlocking the root.");
            let passphrase = Passphrase { name: "that passphrase".into(), bytes: typed.into() };
            let served = supervisor::run_bare(config.clone(), Job::ServeRoot, Some(passphrase));
            // The stack has logged the cause.
            served.err().context("the root's stack has stopped")?;
        } else if !snapshots.is_empty() {
            offer_rollback(&config, &snapshots, console)?;
        }
    }
}

pub fn run(uuid: &str) -> anyhow::Result<()> {
    // Starting a process opens the working directory, which must not wait for the root.
    std::env::set_current_dir("/scheme/initfs")?;
    let mut console = Console::open().context("the console cannot be opened")?;
    loop {
        let Err(error) = open(uuid, &mut console);
        log::error!("the root cannot be opened: {error:#}");
        // What is typed here may be meant as the passphrase.
        console.ask_secret("Press Enter to try again.")?;
    }
}
