//! Runs a tool into the plugin's log, and picks the cause out of what a failed one printed.

use std::fs::File;
use std::io::Write;
use std::process::Command;

use super::{Job, Problem};

const EXCERPT_LINES: usize = 8;
const LINE_LENGTH: usize = 400;

pub(super) fn run(job: &Job, activity: &str, mut command: Command) -> Result<(), Problem> {
    let program = command.get_program().to_string_lossy().into_owned();
    let words: Vec<_> = command.get_args().map(|a| a.to_string_lossy()).collect();
    let words = [&*program].into_iter().chain(words.iter().map(|w| &**w));
    let mut log = File::options().append(true).open(job.log())?;
    writeln!(log, "$ {}", shlex::try_join(words)?)?;

    // The search for the cause knows only English messages.
    let output = command
        .env("LC_ALL", "C")
        .output()
        .map_err(|error| Problem::new(format!("{program} does not start: {error}")))?;
    let printed = [output.stdout, output.stderr].concat();
    log.write_all(&printed)?;
    if output.status.success() {
        return Ok(());
    }
    let step = format!("{activity} with {program} failed ({})", output.status);
    Err(diagnose(&step, &String::from_utf8_lossy(&printed)))
}

/// The first error is the cause; later ones mostly follow from it.
pub(super) fn diagnose(step: &str, printed: &str) -> Problem {
    let lines: Vec<String> = printed
        .lines()
        .filter(|line| !line.trim().is_empty())
        .map(|line| line.chars().take(LINE_LENGTH).collect())
        .collect();
    let first = lines.iter().position(|line| is_error(line));
    let excerpt = &lines[first.unwrap_or(lines.len().saturating_sub(EXCERPT_LINES))..];
    let excerpt = &excerpt[..excerpt.len().min(EXCERPT_LINES)];
    let summary = match first.map(|index| &lines[index]).or(lines.last()) {
        Some(line) => format!("{step}: {}", line.trim()),
        None => step.to_owned(),
    };
    Problem {
        summary,
        excerpt: if excerpt.len() > 1 {
            excerpt.join("\n")
        } else {
            String::new()
        },
    }
}

fn is_error(line: &str) -> bool {
    const SIGNS: [&str; 9] = [
        "error:",
        "error #",
        "fatal ",
        "CMake Error",
        "undefined reference",
        "multiple definition",
        "cannot find",
        "file format not recognized",
        "recompile with",
    ];
    SIGNS.iter().any(|sign| line.contains(sign))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_first_error_is_the_cause() {
        let printed = "plugin.c:9:1: warning: unused variable 'error_text'\n\
                       ld: plugin.o: undefined reference to `cudaFree'\n\
                       collect2: error: ld returned 1 exit status\n";
        let problem = diagnose("linking failed", printed);
        assert_eq!(
            problem.summary,
            "linking failed: ld: plugin.o: undefined reference to `cudaFree'"
        );
        assert!(!problem.excerpt.contains("warning"));
    }

    #[test]
    fn unknown_output_is_shown_from_its_end() {
        let printed: String = (1..=50).map(|n| format!("line {n}\n")).collect();
        let problem = diagnose("compiling failed", &printed);
        assert_eq!(problem.summary, "compiling failed: line 50");
        assert_eq!(problem.excerpt.lines().next(), Some("line 43"));
    }
}
