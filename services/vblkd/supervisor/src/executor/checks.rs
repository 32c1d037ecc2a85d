//! Finds out whether the host allows a change, before that touches anything.

use std::collections::HashSet;

use anyhow::Context as _;
use vblk_config::{Config, Kind};
use vblk_os::process;
use vblk_supervisor_core::{Checks, Event, NodeId, Ticket};

use super::disk::{Disk, claim, endpoint};
use super::file::refusals;
use super::handle::Handle;
use super::threads;

/// `disks` are those that the stack has now.
pub fn check<'a>(
    handle: Handle,
    ticket: Ticket,
    checks: Checks,
    disks: impl Iterator<Item = &'a Disk>,
    disk: impl Fn(NodeId) -> Option<&'a Disk>,
    boot: u128,
) {
    let Checks { files, disks: new_disks, closing, expected, reduced } = checks;
    let (loaded, unloaded): (Vec<_>, Vec<_>) =
        closing.into_iter().filter_map(&disk).partition(|it| it.claim.is_loaded());
    let no_vm_returns =
        loaded.iter().try_for_each(|it| it.claim.check_no_vm_returns(&it.spec.title()));
    let claim_files: Vec<_> =
        unloaded.iter().map(|it| (it.claim_file(), it.spec.title())).collect();

    let mut addresses = Vec::new();
    for (title, new) in &new_disks {
        addresses
            .extend(endpoint::wanted("", new, 0).into_iter().map(|it| (title.clone(), it.address)));
    }
    let mut foreign: HashSet<_> = addresses.iter().map(|(_, it)| endpoint::slot(it)).collect();
    for disk in disks {
        disk.endpoints.iter().for_each(|(_, it)| _ = foreign.remove(&endpoint::slot(&it.address)));
        // One that has none yet may be binding them at this moment.
        if disk.endpoints.is_empty() {
            for it in endpoint::wanted("", disk.config(), 0) {
                let slot = endpoint::slot(&it.address);
                foreign.retain(|other| *other != slot);
            }
        }
    }
    let is_foreign = |(_, it): &&(String, _)| foreign.contains(&endpoint::slot(it));
    let addresses: Vec<_> = addresses.iter().filter(is_foreign).cloned().collect();

    let mut lost = Vec::new();
    for (node, reduced) in &reduced {
        let kept = endpoint::wanted("", reduced, 0);
        let open = disk(*node).into_iter().flat_map(|disk| &disk.endpoints);
        lost.extend(
            open.filter(|(_, it)| !kept.iter().any(|kept| kept.is(it)))
                .map(|(number, _)| (*node, *number)),
        );
    }

    threads::run(move || {
        let check = || {
            for (title, file) in &files {
                refusals::check_can_exist(file).context(title.clone())?;
            }
            // All at once, which also shows that there are handles enough.
            let listen = |(title, it): &(String, _)| endpoint::listen(it).context(title.clone());
            addresses.iter().map(listen).collect::<Result<Vec<_>, _>>()?;
            no_vm_returns?;
            for (file, title) in &claim_files {
                claim::check_file(file.as_deref(), boot, title)?;
            }
            for file in &expected {
                refusals::check_is_the_same(file)
                    .with_context(|| format!("file \"{}\"", file.name))?;
            }
            anyhow::Ok(lost)
        };
        handle.send(Event::Checked(ticket, check().map_err(|error| format!("{error:#}"))));
    });
}

/// For a stack that is down: fails if a VM is waiting to reconnect to any of these nodes.
pub fn check_no_vm_returns(
    config: &Config,
    nodes: impl Iterator<Item = usize>,
) -> anyhow::Result<()> {
    for node in nodes.map(|node| &config.nodes[node]) {
        if let Kind::Disk(disk) = &node.kind {
            let file = claim::file(&config.run_dir, &node.name, disk);
            claim::check_file(
                file.as_deref(),
                process::boot_id()?,
                &format!("disk \"{}\"", node.name),
            )?;
        }
    }
    Ok(())
}
