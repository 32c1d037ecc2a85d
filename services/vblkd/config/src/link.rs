//! Ties nodes together: resolves each `on`, and sorts children before their parents.
//! Nothing here recurses, so no shape of graph can exhaust the stack.

use std::cell::Cell;
use std::cmp::Reverse;
use std::collections::{BinaryHeap, HashMap};

use crate::error::{Error, Fault, Span, quote, suggest};
use crate::graph::{Edge, Kind, Node};
use crate::name::check_name;
use crate::pci;
use crate::source::Declaration;

const MAX_DEPTH: usize = 16;

/// An index into the declarations, and the name of an export.
type Target<'a> = (usize, &'a str);

/// The nodes of all of a config's files. No two have one name.
pub(crate) struct Declarations<'a> {
    /// In the order of the files.
    pub all: Vec<&'a Declaration>,
    /// The indices of `all`, in the order of their names.
    by_name: Vec<usize>,
    /// Thousands of nodes in a row name the same pool.
    last_found: Cell<usize>,
}

/// The graph, with children before their parents.
pub(crate) struct Linked<'a> {
    /// With `writes` not yet set.
    pub nodes: Vec<Node>,
    /// The declaration of each node.
    pub declared: Vec<&'a Declaration>,
    /// The indices of `nodes`, in the order of their names.
    pub by_name: Vec<usize>,
}

impl<'a> Declarations<'a> {
    pub fn new(all: Vec<&'a Declaration>) -> Result<Self, Error> {
        let mut by_name: Vec<_> = (0..all.len()).collect();
        by_name.sort_by_key(|&index| &all[index].name);
        let twins = by_name.windows(2).filter(|pair| all[pair[0]].name == all[pair[1]].name);
        if let Some(&[first, second]) = twins.min_by_key(|pair| pair[1]) {
            let (first, second) = (all[first], all[second]);
            let fault =
                Fault::new(&second.span, format!("the name `{}` is used twice", first.name))
                    .also(
                        &first.file,
                        &first.span,
                        format!("a {} has it already", first.kind.name()),
                    )
                    .help("rename one: names are unique across kinds");
            return Err(second.refuse(fault));
        }
        Ok(Self { all, by_name, last_found: Cell::new(0) })
    }

    pub fn find(&self, name: &str) -> Option<usize> {
        if self.all.get(self.last_found.get())?.name != name {
            let found = self.by_name.binary_search_by_key(&name, |&index| &self.all[index].name);
            self.last_found.set(self.by_name[found.ok()?]);
        }
        Some(self.last_found.get())
    }

    /// `kinds` has one for each declaration, with the volumes that fragments add.
    pub fn link(&self, kinds: Vec<Kind>) -> Result<Linked<'a>, Error> {
        let targets_of = |it: &&'a Declaration| -> Result<Vec<_>, _> {
            let resolve = |(text, span): &'a (String, Span)| self.resolve(&kinds, it, text, span);
            it.on.iter().map(resolve).collect::<Result<_, _>>().map_err(|fault| it.refuse(fault))
        };
        let targets = self.all.iter().map(targets_of).collect::<Result<Vec<_>, _>>()?;
        let order = self.sort(&targets)?;
        let mut place = vec![0; order.len()];
        for (position, &index) in order.iter().enumerate() {
            place[index] = position;
        }

        // Sorted, so that moving tables around in the files changes no pool.
        let mut exports = vec![Vec::new(); order.len()];
        for &(node, export) in targets.iter().flatten() {
            exports[node].push(export);
        }
        for names in &mut exports {
            names.sort();
            names.dedup();
        }
        let edge = |&(node, export): &Target| Edge {
            node: place[node],
            export: exports[node].partition_point(|name| *name < export),
        };
        let mut kinds: Vec<_> = kinds.into_iter().map(Some).collect();
        let node = |&index: &usize| {
            let kind = kinds[index].take().expect("each node has one place");
            let has_one_export = !matches!(kind, Kind::Nvme(_) | Kind::Disk(_));
            Node {
                name: self.all[index].name.clone(),
                on: targets[index].iter().map(edge).collect(),
                exports: if has_one_export && !kind.is_pool() {
                    vec![String::new()]
                } else {
                    exports[index].iter().map(|&name| name.to_owned()).collect()
                },
                kind,
                writes: false,
            }
        };
        Ok(Linked {
            nodes: order.iter().map(node).collect(),
            declared: order.iter().map(|&index| self.all[index]).collect(),
            by_name: self.by_name.iter().map(|&index| place[index]).collect(),
        })
    }

    /// `text` is one entry of the `on` of `user`.
    fn resolve(
        &self,
        kinds: &[Kind],
        user: &Declaration,
        text: &'a str,
        span: &Span,
    ) -> Result<Target<'a>, Fault> {
        let fault = |message: String| Fault::new(span, message);
        let (name, rest) = text.split_at(text.find(['/', '@']).unwrap_or(text.len()));
        let Some(node) = self.find(name) else {
            return Err(fault(format!("no node is named {}", quote(name)))
                .help(self.unknown_name_help(kinds, user, name)));
        };
        match (&kinds[node], kinds[node].volumes(), rest.strip_prefix('/')) {
            (Kind::Disk(_), ..) => {
                Err(fault(format!("`{name}` is a disk, and nothing sits on a disk"))
                    .help(format!("name what is below it: {}", quote(&self.all[node].on[0].0))))
            }
            (Kind::Nvme(_), _, Some(export)) if pci::is_export(export) => Ok((node, export)),
            (Kind::Nvme(_), ..) => {
                Err(fault(format!("`{name}` is a drive, so `on` must name one of its namespaces"))
                    .help(format!(
                        "write \"{name}/1\" for namespace 1, or \"{name}/1p2\" for its partition 2"
                    )))
            }
            (_, Some(_), Some(export)) => {
                export.splitn(2, '@').try_for_each(check_name).map_err(|e| {
                    fault(e).help(format!("write \"{name}/VOLUME\" or \"{name}/VOLUME@SNAPSHOT\""))
                })?;
                Ok((node, export))
            }
            (_, Some(volumes), None) => {
                let volume = volumes.keys().next().map_or("VOLUME", String::as_str);
                Err(fault(format!("`{name}` is a pool, so `on` must name one of its volumes"))
                    .help(format!("write {}", quote(&format!("{name}/{volume}{rest}")))))
            }
            _ if rest.is_empty() => Ok((node, "")),
            (kind, ..) => Err(fault(format!(
                "`{name}` is a {}, and only a pool has volumes and snapshots",
                kind.name()
            ))
            .help(format!("write \"{name}\", or put a [snap.NAME] on it"))),
        }
    }

    fn unknown_name_help(&self, kinds: &[Kind], user: &Declaration, name: &str) -> String {
        for (node, kind) in self.all.iter().zip(kinds) {
            if kind.volumes().is_some_and(|volumes| volumes.contains_key(name)) {
                return format!("did you mean `{}/{name}`?", node.name);
            }
            if name.split_once('.') == Some((kind.name(), &node.name)) {
                return format!("did you mean `{}`?", node.name);
            }
        }
        let others = self.all.iter().filter(|it| it.name != user.name);
        let bases = others.filter(|it| !matches!(it.kind, Kind::Disk(_)));
        suggest(name, "nodes to sit on", &bases.map(|it| &*it.name).collect::<Vec<_>>())
    }

    /// The declarations in their final order: always next is the first whose children are placed.
    fn sort(&self, targets: &[Vec<Target>]) -> Result<Vec<usize>, Error> {
        let mut parents = vec![Vec::new(); targets.len()];
        for (parent, children) in targets.iter().enumerate() {
            children.iter().for_each(|&(child, _)| parents[child].push(parent));
        }
        let mut unplaced_children: Vec<_> = targets.iter().map(Vec::len).collect();
        let bottoms = (0..targets.len()).filter(|&node| targets[node].is_empty());
        let mut ready: BinaryHeap<_> = bottoms.map(Reverse).collect();
        let mut order = Vec::with_capacity(targets.len());
        // Zero until the node is placed.
        let mut depth = vec![0; targets.len()];
        while let Some(Reverse(node)) = ready.pop() {
            order.push(node);
            depth[node] = 1 + targets[node].iter().map(|&(it, _)| depth[it]).max().unwrap_or(0);
            if depth[node] > MAX_DEPTH {
                let top = self.all[node];
                let message = format!("`{}` makes a stack deeper than {MAX_DEPTH} nodes", top.name);
                let fault = Fault::new(&top.on[0].1, message).help("remove a layer below it");
                return Err(top.refuse(fault));
            }
            for &parent in &parents[node] {
                unplaced_children[parent] -= 1;
                if unplaced_children[parent] == 0 {
                    ready.push(Reverse(parent));
                }
            }
        }
        if order.len() < targets.len() {
            return Err(self.cycle(targets, &depth));
        }
        Ok(order)
    }

    /// Every node that is left has a child that is left, so following those must come round.
    fn cycle(&self, targets: &[Vec<Target>], depth: &[usize]) -> Error {
        // Each node on the way, with the entry of its `on` that was followed.
        let mut trail: Vec<(usize, usize)> = Vec::new();
        let mut position_in_trail = HashMap::new();
        let mut node = depth.iter().position(|&d| d == 0).expect("a node is left");
        while !position_in_trail.contains_key(&node) {
            let entry = targets[node].iter().position(|&(child, _)| depth[child] == 0);
            let entry = entry.expect("a child is left");
            position_in_trail.insert(node, trail.len());
            trail.push((node, entry));
            node = targets[node][entry].0;
        }
        let ring = &trail[position_in_trail[&node]..];
        let mut names: Vec<_> = ring.iter().map(|&(seen, _)| &*self.all[seen].name).collect();
        if names.len() > MAX_DEPTH {
            names.truncate(MAX_DEPTH);
            names.push("...");
        }
        let (last, entry) = trail[trail.len() - 1];
        let message = format!("the nodes form a cycle: {} -> {}", names.join(" -> "), names[0]);
        let fault = Fault::new(&self.all[last].on[entry].1, message)
            .help("change one `on`, so that the stack ends in a file or a drive");
        self.all[last].refuse(fault)
    }
}
