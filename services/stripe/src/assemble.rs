//! Puts the children in the order that their headers give, or makes a stripe of them.
//!
//! Nothing but a stale copy of a header is written until every child is accounted for.
//! Generation 0 goes to every member before any gets generation 1, and all have that before the
//! stripe is served. So one that was ever used is never taken for one that was left half made.
//!
//! The generation moves on by two when a stack starts and when it stops, one step at a time, so a
//! member that is two behind another is an old copy.

use anyhow::{Context as _, anyhow, bail, ensure};
use vblk_function::control::Making;
use vblk_function::store::{self, BLOCK_BYTES, Block, Uuid};
use vblk_function::{Context, Geometry, Health, Start};
use zerocopy::{FromZeros, IntoBytes};

use crate::Settings;
use crate::format::{HEADER_MAGIC, Header, MAX_MEMBERS, pack_names};
use crate::layout::{DATA_OFFSET, Layout};

/// A header flag, which readers may ignore: when this header was written, every member had reached
/// the generation before it. Stripes from before the flag may be further apart, after failed writes.
const IN_STEP: u16 = 0x1000;

pub struct Assembly {
    pub layout: Layout,
    /// The child at each position.
    pub children: Vec<u8>,
    pub geometry: Geometry,
}

struct Member<'a> {
    child: u8,
    name: &'a str,
    geometry: Geometry,
    found: Option<Found>,
    /// A copy of its header that is whole.
    copy: u8,
}

struct Found {
    stripe: Uuid,
    generation: u64,
    header: Header,
    has_both_copies: bool,
    is_in_step: bool,
}

/// `moves_on` says that the stack is starting or stopping, and not just replacing this process.
pub async fn open(
    cx: &Context,
    start: &Start,
    settings: Settings,
    moves_on: bool,
) -> anyhow::Result<Assembly> {
    ensure!((2..=MAX_MEMBERS).contains(&start.children.len()), "it has 2 to 16 members");
    let mut members = Vec::new();
    for (child, given) in (0..).zip(&start.children) {
        let member = examine(cx, start, child).await;
        members.push(member.with_context(|| format!("member {} cannot be used", given.name))?);
    }
    let is_new = members.iter().flat_map(|it| &it.found).all(|found| found.generation == 0);
    let layout = match is_new {
        true => make(cx, start, settings, &mut members).await?,
        false => resume(cx, start, settings, &mut members, moves_on).await?,
    };
    let each = || members.iter().map(|member| member.geometry);
    let geometry = Geometry {
        size: layout.size(),
        block_size: each().map(|it| it.block_size).fold(0, u32::max),
        granularity: each().map(|it| it.granularity).fold(0, u32::max),
        read_only: each().any(|it| it.read_only),
        unmaps: each().all(|it| it.unmaps),
        fresh: is_new,
    };
    Ok(Assembly { layout, children: members.iter().map(|it| it.child).collect(), geometry })
}

async fn examine<'a>(cx: &Context, start: &'a Start, child: u8) -> anyhow::Result<Member<'a>> {
    let given = &start.children[usize::from(child)];
    let geometry = given.geometry.clone().map_err(|why| anyhow!(why))?;
    ensure!(
        geometry.size >= DATA_OFFSET + BLOCK_BYTES,
        "it is too small: a member's header takes 1 MiB"
    );
    let mut member = Member { child, name: &given.name, geometry, found: None, copy: 0 };
    if start.making != Making::Always
        && let Some((block, copy)) = store::read_header(cx, child, HEADER_MAGIC).await?
    {
        let (generation, header) = (block.generation.get(), Header::parse(&block)?);
        let mut other = Block::new_zeroed();
        let read = cx.read(child, u64::from(1 - copy) * BLOCK_BYTES, other.as_mut_bytes()).await;
        let has_both_copies = read.is_ok() && other.is_sound(HEADER_MAGIC);
        member.found = Some(Found {
            stripe: block.store,
            generation,
            header,
            has_both_copies,
            is_in_step: block.features.get() & IN_STEP != 0,
        });
        member.copy = copy;
    }
    Ok(member)
}

fn smallest<'a>(members: &'a [Member]) -> &'a Member<'a> {
    members.iter().min_by_key(|member| member.geometry.size).expect("it has members")
}

async fn make(
    cx: &Context,
    start: &Start,
    settings: Settings,
    members: &mut [Member<'_>],
) -> anyhow::Result<Layout> {
    for member in members.iter().filter(|member| member.found.is_none()) {
        let blank = store::check_blank(cx, start, member.child, member.geometry).await;
        blank.with_context(|| format!("{} is no member of a stripe", member.name))?;
    }
    ensure!(
        start.making != Making::Never && members.iter().all(|it| !it.geometry.read_only),
        "it was left half made, and cannot be finished now"
    );
    let least = smallest(members);
    let layout = Layout::new(members.len() as u64, least.geometry.size, settings.chunk_size);
    ensure!(
        layout.rows > 0,
        "member {} is too small: it needs 1 MiB for its header and {}K for a chunk",
        least.name,
        layout.chunk_size >> 10
    );
    for member in members.iter_mut() {
        let marked = store::write_marker(cx, member.child, member.geometry).await;
        marked.with_context(|| format!("member {} cannot be written", member.name))?;
        // The marker is in the first copy, which therefore has to be written last.
        member.copy = 0;
    }
    let stripe = store::new_uuid(cx);
    store::recognise(cx, start, store::identity("stripe", stripe))?;
    for generation in [0, 1] {
        write_headers(cx, members, stripe, generation, true, layout).await?;
    }
    Ok(layout)
}

/// Opens a stripe that exists, and grows it if it can. Leaves `members` in its order.
async fn resume(
    cx: &Context,
    start: &Start,
    settings: Settings,
    members: &mut [Member<'_>],
    moves_on: bool,
) -> anyhow::Result<Layout> {
    let (stripe, stored) = check_members(cx, start, members).await?;
    store::recognise(cx, start, store::identity("stripe", stripe))?;
    refuse_old_copies(cx, start, members)?;
    if let Some(wanted) = settings.chunk_size.filter(|size| *size != stored.chunk_size) {
        bail!(
            "chunk_size = {}K, but the stripe was made with {}K",
            wanted >> 10,
            stored.chunk_size >> 10
        );
    }
    let least = smallest(members);
    ensure!(
        least.geometry.size >= stored.member_size(),
        "member {} has been cut short: it has {} bytes of {}",
        least.name,
        least.geometry.size,
        stored.member_size()
    );
    let grown = stored.on(least.geometry.size);
    members.sort_by_key(|member| member.found.as_ref().map(|found| found.header.position));
    if members.iter().any(|member| member.geometry.read_only) {
        return Ok(stored);
    }
    let all = || members.iter().flat_map(|member| &member.found);
    let newest = all().map(|found| found.generation).fold(0, u64::max);
    let is_level = all().all(|found| found.generation == newest);
    let was_in_step = all().any(|found| found.generation == newest && found.is_in_step);
    let is_half_made = all().any(|found| found.generation == 0);
    let names = pack_names(members.iter().map(|member| member.name));
    let is_current = |found: &Found| {
        found.has_both_copies && found.header.layout == grown && found.header.names == names
    };
    if !is_half_made && !moves_on && all().all(is_current) {
        return Ok(stored);
    }
    // A new size is recorded before it is served, so that a member that shrinks back is noticed.
    let written = async {
        if !is_level {
            write_headers(cx, members, stripe, newest, was_in_step, stored).await?;
        }
        for generation in [newest + 1, newest + 2] {
            write_headers(cx, members, stripe, generation, true, grown).await?;
        }
        anyhow::Ok(())
    };
    match written.await {
        Ok(()) => Ok(grown),
        Err(error) if is_half_made => Err(error),
        // What it held is still whole, so this is no reason to fail the disks above.
        Err(error) => {
            let what = if grown == stored { "" } else { "it cannot grow: " };
            cx.set_health(Health::Degraded, format!("{what}{error:#}"));
            Ok(stored)
        }
    }
}

fn refuse_old_copies(cx: &Context, start: &Start, members: &[Member<'_>]) -> anyhow::Result<()> {
    let all = || members.iter().filter_map(|it| Some((it.name, it.found.as_ref()?)));
    let newest = all().filter(|(_, it)| it.is_in_step).max_by_key(|(_, it)| it.generation);
    if let Some((witness, newest)) = newest.filter(|_| !cx.remembered().may_differ)
        && let Some((old, _)) = all().find(|(_, it)| it.generation + 1 < newest.generation)
    {
        bail!(
            "member {old} is an older copy than {witness}; restore all of them from one time, or `vblk adopt {}` accepts the mixture",
            start.name
        );
    }
    Ok(())
}

/// Checks that the children are all the members of one stripe, each once, and returns that one.
async fn check_members(
    cx: &Context,
    start: &Start,
    members: &[Member<'_>],
) -> anyhow::Result<(Uuid, Layout)> {
    let all = || members.iter().filter_map(|it| Some((it.name, it.found.as_ref()?)));
    // The stripe that most children belong to is the one that was meant; the first, of equals.
    let votes = |found: &Found| all().filter(|(_, other)| other.stripe == found.stripe).count();
    let (witness, truth) =
        all().rev().max_by_key(|(_, found)| votes(found)).context("it has no header")?;
    let mut layout = truth.header.layout;
    let (mut seats, mut faults) = (Vec::<(u64, &str)>::new(), Vec::new());
    for Member { child, name, geometry, found, .. } in members {
        let Some(Found { stripe, header, .. }) = found else {
            let content = store::content(cx, *child, *geometry).await;
            faults.push(
                match content.with_context(|| format!("member {name} cannot be used"))? {
                    Some(content) => format!("{name} is no member: it holds {content}"),
                    None => format!("{name} is no member: it is blank"),
                },
            );
            continue;
        };
        if *stripe != truth.stripe {
            faults.push(format!("{name} is a member of another stripe than {witness}"));
        } else if (Layout { rows: layout.rows, ..header.layout }) != layout {
            faults.push(format!("the headers of {witness} and {name} disagree"));
        } else if let Some((_, twin)) = seats.iter().find(|(it, _)| *it == header.position) {
            faults.push(format!("{twin} and {name} are copies of the same member"));
        } else {
            seats.push((header.position, name));
            // Growth may have been cut short before it reached every header.
            layout.rows = layout.rows.max(header.layout.rows);
        }
    }
    for (position, name) in (0..).zip(truth.header.member_names()) {
        if seats.iter().all(|(taken, _)| *taken != position) {
            let (number, of) = (position + 1, layout.members);
            faults.push(format!("member {number} of {of}, known as {name}, is missing"));
        }
    }
    ensure!(
        faults.is_empty(),
        "{}; it needs just the members that it was made with (`vblk format {}` would destroy what they hold)",
        faults.join("; "),
        start.name
    );
    Ok((truth.stripe, layout))
}

/// `members` is in the stripe's order.
async fn write_headers(
    cx: &Context,
    members: &mut [Member<'_>],
    stripe: Uuid,
    generation: u64,
    is_in_step: bool,
    layout: Layout,
) -> anyhow::Result<()> {
    let names = pack_names(members.iter().map(|member| member.name));
    let mut block = Block::new(HEADER_MAGIC, stripe);
    block.generation = generation.into();
    block.features = if is_in_step { IN_STEP } else { 0 }.into();
    for (position, member) in (0..).zip(members) {
        Header { position, layout, names }.write_to(&mut block);
        let written = store::write_header(cx, member.child, &mut block, &mut member.copy).await;
        written.with_context(|| format!("the header of {} cannot be written", member.name))?;
    }
    Ok(())
}
