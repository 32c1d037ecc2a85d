//! Works out, from the headers that the children hold, which legs can be believed.
//!
//! Legs are known by their UUIDs, not by their position. The newest header is right. When it
//! cannot be known to be the newest, the user has to say which leg is: nothing is written
//! until that is settled.

use anyhow::{Context as _, anyhow, bail, ensure};
use vblk_function::control::{Child, Making};
use vblk_function::store::{self, BLOCK_BYTES, Uuid};
use vblk_function::{Context, MAX_LEGS, Start};

use crate::format::{DATA_OFFSET, HEADER_MAGIC, Header, Layout};
use crate::make::make;
use crate::members::{
    KEPT_ALIKE, KEPT_IN_SYNC, KEPT_MIRROR, KEPT_RECORDED, KEPT_TRIED, Member, Members,
};
use crate::{Mirror, Settings};

/// Puts a forced header ahead of any that an absent leg holds from the same past.
const FORCE_LEAP: u64 = 1 << 32;

/// A child's header.
pub(crate) struct Found {
    pub mirror: Uuid,
    pub generation: u64,
    pub header: Header,
    copy: u8,
}

pub(crate) enum Content {
    Leg(Box<Found>),
    Blank,
    Foreign(String),
    Unusable(String),
}

async fn examine(cx: &Context, start: &Start, child: u8) -> anyhow::Result<Content> {
    let geometry =
        start.children[usize::from(child)].geometry.clone().map_err(|why| anyhow!(why))?;
    ensure!(
        geometry.size >= DATA_OFFSET + BLOCK_BYTES,
        "it is too small: a leg's metadata takes 1 MiB"
    );
    let stored = match start.making {
        Making::Always => None,
        _ => store::read_header(cx, child, HEADER_MAGIC).await?,
    };
    let Some((block, copy)) = stored else {
        if start.making != Making::Always
            && let Some(found) = store::content(cx, child, geometry).await?
        {
            return Ok(Content::Foreign(format!("it holds {found}")));
        }
        ensure!(!geometry.read_only, "it is blank, but read-only");
        return Ok(Content::Blank);
    };
    let header = Header::parse(&block)?;
    ensure!(geometry.size - DATA_OFFSET >= header.size.get(), "it is shorter than the mirror");
    Ok(Content::Leg(Box::new(Found {
        mirror: block.store,
        generation: block.generation.get(),
        header,
        copy,
    })))
}

impl Found {
    /// Whether it was in sync when its header was written.
    fn is_complete(&self) -> bool {
        self.header.has_in_sync(self.header.leg)
    }

    /// Whether an older header of this mirror has been used without any leg that is in sync here.
    pub fn has_parted_from(&self, other: &Self) -> bool {
        let went_on =
            self.header.limit_of(other.header.leg).is_some_and(|limit| other.generation > limit);
        went_on
            && !other
                .header
                .slots()
                .any(|slot| slot.in_sync != 0 && self.header.has_in_sync(slot.leg))
    }

    /// Whether `other` is of this mirror, or has been turned away by a force.
    fn accounts_for(&self, other: &Self) -> bool {
        other.mirror == self.mirror || self.header.slots().any(|slot| slot.leg == other.header.leg)
    }
}

impl Content {
    pub fn found(&self) -> Option<&Found> {
        if let Self::Leg(found) = self { Some(found) } else { None }
    }
}

pub async fn open(cx: Context, start: &Start, settings: &Settings) -> anyhow::Result<Mirror> {
    let mirror = assemble(cx, start, settings).await?;
    mirror.cx.keep().store(KEPT_MIRROR, &mirror.uuid);
    Ok(mirror)
}

async fn assemble(cx: Context, start: &Start, settings: &Settings) -> anyhow::Result<Mirror> {
    let mut contents = Vec::new();
    for (child, _) in (0..).zip(&start.children) {
        let content = examine(&cx, start, child).await;
        contents.push(content.unwrap_or_else(|error| Content::Unusable(format!("{error:#}"))));
    }
    settings.legs.screen(&cx, start, &mut contents);
    if contents.iter().filter_map(Content::found).all(|found| found.generation == 0) {
        return make(cx, start, settings, &contents).await;
    }
    let truth = choose(start, settings, &contents)?;
    let stored =
        Layout { size: truth.header.size.get(), region_size: truth.header.region_size.get() };
    let (members, copy_all) = enrol(&cx, start, settings, &contents, truth)?;
    let has_source = truth.header.source_leg() == members.list[members.source].uuid;
    settings.legs.check(
        start,
        &contents,
        &members,
        !has_source && cx.keep().load::<u8>(KEPT_ALIKE) == 0,
    )?;
    // A leg that is out has to fit when it returns.
    let room = |child: &Child| {
        child
            .geometry
            .as_ref()
            .ok()
            .filter(|it| !it.read_only)
            .map_or(0, |it| it.size.saturating_sub(DATA_OFFSET))
    };
    let layout = stored.grown_to(
        start.children.iter().map(room).min().filter(|_| members.is_whole()).unwrap_or(0),
    );
    let mirror = Mirror::new(cx, start, settings, truth.mirror, layout, members);
    let in_sync: Vec<_> = mirror.members.borrow().in_sync().collect();
    for child in in_sync {
        mirror.read_bitmap(child, stored).await;
    }
    if copy_all && !mirror.geometry.read_only {
        for (child, content) in (0..).zip(&contents) {
            if let (Content::Blank, Ok(geometry)) =
                (content, &start.children[usize::from(child)].geometry)
            {
                let marked = store::write_marker(&mirror.cx, child, *geometry).await;
                marked.context("a new leg cannot be written")?;
            }
        }
        // Before any header says that these legs need only what the bitmap lists.
        mirror.mark_unsynced(layout.all());
        mirror.write_bitmap().await.context("the bitmap cannot be written")?;
    }
    if layout.size > stored.size {
        mirror.extend_from(stored.size).await?;
    }
    mirror.record().await.context("the headers cannot be written")?;
    Ok(mirror)
}

fn name_of(start: &Start, child: usize) -> &str {
    &start.children[child].name
}

fn force_hint(start: &Start, leg: &str) -> String {
    format!("`vblk mirror force {} {leg}`", start.name)
}

/// The header to go by.
fn choose<'a>(
    start: &Start,
    settings: &Settings,
    contents: &'a [Content],
) -> anyhow::Result<&'a Found> {
    if let Some(leg) = &settings.force {
        let child = start.children.iter().position(|child| child.name == *leg);
        return match &contents[child.with_context(|| format!("it has no leg {leg}"))?] {
            Content::Leg(found) if found.is_complete() => Ok(found),
            Content::Leg(found) => {
                let better = contents
                    .iter()
                    .filter_map(Content::found)
                    .any(|it| it.mirror == found.mirror && it.is_complete());
                ensure!(
                    !better,
                    "leg {leg} has been filled only in part, and would overwrite a whole one"
                );
                log::warn!("leg {leg} was filled only in part: what it lacks is lost");
                Ok(found)
            }
            Content::Blank => bail!("leg {leg} is blank"),
            Content::Foreign(why) | Content::Unusable(why) => {
                bail!("leg {leg} cannot be used: {why}")
            }
        };
    }
    let legs = || {
        contents.iter().enumerate().filter_map(|(child, content)| Some((child, content.found()?)))
    };
    let is_newest = |one: &Found| {
        legs().all(|(_, other)| other.mirror != one.mirror || other.generation <= one.generation)
    };
    let mut candidates = legs()
        .filter(|(_, one)| is_newest(one) && legs().all(|(_, other)| one.accounts_for(other)));
    let only = candidates
        .next()
        .filter(|(_, first)| candidates.all(|(_, other)| other.mirror == first.mirror));
    let Some((newest, truth)) = only else {
        let names: Vec<_> = legs().map(|(child, _)| name_of(start, child)).collect();
        bail!(
            "{} are legs of different mirrors; {} goes on with one",
            names.join(" and "),
            force_hint(start, "LEG")
        );
    };
    for (child, found) in
        legs().filter(|(child, found)| *child != newest && found.mirror == truth.mirror)
    {
        let (one, other) = (name_of(start, newest.min(child)), name_of(start, newest.max(child)));
        ensure!(
            !truth.has_parted_from(found),
            "legs {one} and {other} went on separately; {} keeps that one and overwrites the other",
            force_hint(start, "LEG")
        );
    }
    Ok(truth)
}

/// Gives each child its place. Also returns whether some leg needs all of the data.
fn enrol(
    cx: &Context,
    start: &Start,
    settings: &Settings,
    contents: &[Content],
    truth: &Found,
) -> anyhow::Result<(Members, bool)> {
    let forced = settings.force.is_some();
    let (mut list, mut copy_all) = (Vec::<Member>::new(), forced);
    for ((child, content), given) in (0..).zip(contents).zip(&start.children) {
        let name = given.name.clone();
        let mut member = Member {
            uuid: Uuid::default(),
            name,
            child: Ok(child),
            in_sync: false,
            promoted: false,
            known: 0,
            tried: 0,
            copy: 0,
            repairs: 0,
        };
        let room =
            given.geometry.as_ref().map_or(0, |geometry| geometry.size.saturating_sub(DATA_OFFSET));
        match content {
            Content::Foreign(why) | Content::Unusable(why) => member.child = Err(why.clone()),
            Content::Blank if room < truth.header.size.get() => {
                member.child = Err("it is shorter than the mirror".into())
            }
            Content::Blank => (member.uuid, copy_all) = (store::new_uuid(cx), true),
            Content::Leg(found) if found.mirror != truth.mirror => {
                (member.uuid, member.child) =
                    (found.header.leg, Err("it is a leg of another mirror".into()))
            }
            Content::Leg(found) => {
                let twin = list.iter().find(|other| other.uuid == found.header.leg);
                if let Some(twin) = twin {
                    bail!("{} and {} are copies of the same leg", twin.name, member.name);
                }
                (member.uuid, member.known, member.copy) =
                    (found.header.leg, found.generation, found.copy);
                match truth.header.slots().find(|slot| slot.leg == member.uuid) {
                    _ if forced => member.in_sync = member.uuid == truth.header.leg,
                    // An old copy of the leg: the bitmap does not go back that far.
                    Some(slot) if found.generation < slot.known.get() => copy_all = true,
                    Some(slot) => {
                        member.in_sync =
                            slot.in_sync != 0 && !settings.legs.reopened.contains(&member.name)
                    }
                    None => {
                        member.child = Err(format!(
                            "it was dropped; `vblk reload --overwrite {}` fills it anew",
                            member.name
                        ));
                        (member.uuid, member.known) = Default::default();
                    }
                }
            }
        }
        list.push(member);
    }

    // A header that has not reached every leg promotes none: a leg that lacks it would start
    // without the promoted one.
    let voters = list.iter().zip(contents).filter(|(member, _)| member.in_sync && !forced);
    let voters: Vec<_> = voters.filter_map(|(_, content)| content.found()).collect();
    for member in &mut list {
        member.in_sync &= voters.iter().all(|found| found.header.has_in_sync(member.uuid));
    }
    // The same goes for a leg that is absent now. And if that one alone has a predecessor's last
    // header, it would start without those that the header put out.
    let (tried, recorded): (u64, u64) = (cx.keep().load(KEPT_TRIED), cx.keep().load(KEPT_RECORDED));
    if tried > recorded.min(truth.generation) && !forced {
        let in_sync: [Uuid; MAX_LEGS] = cx.keep().load(KEPT_IN_SYNC);
        list.iter_mut().for_each(|member| member.in_sync &= in_sync.contains(&member.uuid));
    }
    // A predecessor that had recorded no more than this header says rules out that an absent leg
    // went on alone. After a cold start nothing does.
    let settled = forced || (1..=truth.generation).contains(&recorded);
    let absent: Vec<_> =
        truth.header.slots().filter(|slot| list.iter().all(|m| m.uuid != slot.leg)).collect();
    if !settled && absent.iter().any(|slot| slot.in_sync != 0)
        || !list.iter().any(|member| member.in_sync)
    {
        let causes = list.iter().zip(contents).filter_map(|(member, content)| {
            match (&member.child, content) {
                (Err(why), _) => Some(format!("{}: {why}; ", member.name)),
                (_, Content::Blank) => Some(format!("{} is blank; ", member.name)),
                _ => None,
            }
        });
        let present =
            list.iter().find(|member| member.uuid == truth.header.leg).map_or("LEG", |m| &m.name);
        bail!(
            "a leg that may hold the newest data is missing ({}put it back, or go on without it by {}{})",
            causes.collect::<String>(),
            force_hint(start, present),
            if truth.is_complete() { "" } else { ", though that leg has been filled only in part" }
        );
    }
    // Legs that are out keep their slots, so that they are known when they return.
    let mut absent = absent.into_iter();
    for member in list.iter_mut().filter(|member| member.uuid == Uuid::default()) {
        (member.uuid, member.known) = absent
            .next()
            .map_or_else(|| (store::new_uuid(cx), 0), |slot| (slot.leg, slot.known.get()));
        member.tried = truth.header.tried_on(member.uuid).unwrap_or(0);
        if member.tried >= truth.generation {
            member.tried = member.tried.max(tried);
        }
    }

    let is_source = |member: &Member| member.in_sync && member.uuid == truth.header.source_leg();
    let source = list.iter().position(is_source);
    let unchanged = source.is_some()
        && !copy_all
        && list.iter().all(|member| member.child.is_err() || member.known == truth.generation)
        && list.len() == truth.header.slots().count()
        && list.iter().all(|member| {
            truth
                .header
                .slots()
                .any(|slot| slot.leg == member.uuid && (slot.in_sync != 0) == member.in_sync)
        });
    let source = source.or(list.iter().position(|member| member.in_sync)).unwrap_or_default();
    let newest =
        contents.iter().filter_map(Content::found).filter(|found| found.mirror == truth.mirror);
    let generation = newest.map(|found| found.generation).fold(tried, u64::max);
    let generation = generation + if forced { FORCE_LEAP } else { 0 };
    if unchanged {
        cx.keep().store(KEPT_RECORDED, &truth.generation);
    }
    let changes = (!unchanged).into();
    Ok((Members { list, source, generation, changes, recorded: 0, announced: false }, copy_all))
}
