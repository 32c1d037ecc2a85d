//! What is wrong with a config, and how that is shown: the line, a caret and the fix.

use std::fmt;
use std::ops::Range;
use std::path::Path;
use std::sync::Arc;

use annotate_snippets::{AnnotationKind, Level, Renderer, Snippet};

use crate::text::Text;

/// A range of bytes in the text of one of the config's files.
pub(crate) type Span = Range<usize>;

/// Why a config was refused. It displays as several lines, of which the first is
/// `FILE:LINE: what is wrong` (without `LINE` if the fault lies with the file as a whole).
#[derive(Clone, Debug)]
pub struct Error {
    report: String,
    line: Option<usize>,
}

impl Error {
    /// The line at fault, counted from 1.
    pub fn line(&self) -> Option<usize> {
        self.line
    }

    pub(crate) fn whole_file(path: &Path, message: impl fmt::Display) -> Self {
        Self { report: format!("{}: {message}", path.display()), line: None }
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.report)
    }
}

impl std::error::Error for Error {}

/// An error that has not met its text yet, so that the checks need not carry the text around.
#[derive(Debug)]
pub struct Fault {
    span: Span,
    message: String,
    other: Option<(Arc<Text>, Span, String)>,
    help: Option<String>,
}

impl Fault {
    pub(crate) fn new(span: &Span, message: impl Into<String>) -> Self {
        Self { span: span.clone(), message: message.into(), other: None, help: None }
    }

    pub fn help(mut self, help: impl Into<String>) -> Self {
        self.help = Some(help.into());
        self
    }

    /// Shows the other party to a conflict, which may be in another file.
    pub(crate) fn also(mut self, file: &Arc<Text>, span: &Span, label: impl Into<String>) -> Self {
        self.other = Some((file.clone(), span.clone(), label.into()));
        self
    }

    /// `file` is the one that the fault's own span is in.
    pub(crate) fn render(self, file: &Text) -> Error {
        let Text { path, text } = file;
        let line = 1 + text.bytes().take(self.span.start).filter(|&b| b == b'\n').count();
        let primary = AnnotationKind::Primary.span(first_line(text, &self.span));
        let mut snippet = Snippet::source(text).annotation(primary);
        let mut elsewhere = None;
        if let Some((other, span, label)) = &self.other {
            let context = AnnotationKind::Context.span(first_line(&other.text, span)).label(label);
            if other.path == *path {
                snippet = snippet.annotation(context);
            } else {
                let source = Snippet::source(&other.text).path(other.path.to_string_lossy());
                elsewhere = Some(source.annotation(context));
            }
        }
        let group = (Level::ERROR.no_name())
            .primary_title(format!("{}:{line}: {}", path.display(), self.message))
            .element(snippet)
            .elements(elsewhere)
            .elements(self.help.as_ref().map(|help| Level::HELP.message(help)));
        Error { report: Renderer::plain().render(&[group]), line: Some(line) }
    }
}

/// The start of `span`, in whole characters, so that a huge value makes no huge message.
fn first_line(text: &str, span: &Span) -> Span {
    let start = (0..=span.start).rfind(|&i| text.is_char_boundary(i)).unwrap_or(0);
    let length: usize = (text[start..].char_indices().take(120))
        .take_while(|&(i, c)| start + i < span.end && !matches!(c, '\r' | '\n'))
        .map(|(_, c)| c.len_utf8())
        .sum();
    start..start + length
}

/// Quotes what a user typed, cut short and with invisible characters spelled out.
pub(crate) fn quote(text: &str) -> String {
    match text.char_indices().nth(160) {
        Some((end, _)) => format!("{:?}...", &text[..end]),
        None => format!("{text:?}"),
    }
}

/// The fix for a `word` that is not among `known`: the one that it resembles, or else the list.
pub fn suggest(word: &str, what: &str, known: &[&str]) -> String {
    const LISTED: usize = 20;
    let word: String = word.chars().take(80).flat_map(char::to_lowercase).collect();
    let closest = (known.iter())
        .map(|&k| (strsim::normalized_damerau_levenshtein(&word, &k.to_lowercase()), k))
        .filter(|&(score, _)| score >= 0.6)
        .min_by(|a, b| b.0.total_cmp(&a.0));
    match (closest, known.len()) {
        (Some((_, k)), _) => format!("did you mean `{k}`?"),
        (None, 0) => format!("there are no {what}"),
        (None, ..=LISTED) => format!("the {what} are: {}", known.join(", ")),
        (None, _) => format!("the {what} are: {}, ...", known[..LISTED].join(", ")),
    }
}
