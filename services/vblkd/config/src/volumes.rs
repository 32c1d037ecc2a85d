//! Gives each pool the volumes that fragments add to it by `[snap.POOL.volumes]`.

use crate::error::{Error, Fault, quote, suggest};
use crate::graph::Kind;
use crate::link::Declarations;
use crate::source::{Addition, Source};
use crate::sources::Sources;

/// The kind of each declaration, with all of its volumes.
pub(crate) fn merge(sources: &Sources, declarations: &Declarations) -> Result<Vec<Kind>, Error> {
    let mut kinds: Vec<_> = declarations.all.iter().map(|it| it.kind.clone()).collect();
    for (source, addition) in additions(sources) {
        let kind = declarations.find(&addition.pool).map(|pool| &mut kinds[pool]);
        let volumes = match kind {
            Some(Kind::Layer(layer)) if layer.kind == addition.kind => layer.volumes.as_mut(),
            _ => None,
        };
        let volumes =
            volumes.ok_or_else(|| no_pool(addition, declarations).render(&source.file))?;
        for (name, size) in &addition.volumes {
            if volumes.insert(name.clone(), *size).is_some() {
                return Err(
                    listed_twice(name, addition, sources, declarations).render(&source.file)
                );
            }
        }
    }
    Ok(kinds)
}

fn additions(sources: &Sources) -> impl Iterator<Item = (&Source, &Addition)> {
    sources.iter().flat_map(|(_, source)| source.additions.iter().map(move |it| (source, it)))
}

fn no_pool(Addition { kind, pool, span, .. }: &Addition, declarations: &Declarations) -> Fault {
    let pools = declarations.all.iter().filter(|it| it.kind.is_pool());
    let pools: Vec<_> = pools.map(|it| it.name.as_str()).collect();
    Fault::new(span, format!("no file defines a pool [{kind}.{pool}] to add these volumes to"))
        .help(suggest(pool, "pools", &pools))
}

fn listed_twice(
    name: &str,
    second: &Addition,
    sources: &Sources,
    declarations: &Declarations,
) -> Fault {
    let message = format!("the volume {} of `{}` is listed twice", quote(name), second.pool);
    let fault = Fault::new(&second.volumes_span, message).help("list it in one file");
    let pool = declarations.find(&second.pool).map(|pool| declarations.all[pool]);
    let in_pool = pool.filter(|it| it.kind.volumes().is_some_and(|all| all.contains_key(name)));
    let first = in_pool.map(|it| (&it.file, &it.volumes_span)).or_else(|| {
        let has_it = |it: &Addition| it.pool == second.pool && it.volumes.contains_key(name);
        let (source, first) = additions(sources).find(|(_, it)| has_it(it))?;
        Some((&source.file, &first.volumes_span))
    });
    match first {
        Some((file, span)) => fault.also(file, span, "listed here too"),
        None => fault,
    }
}
