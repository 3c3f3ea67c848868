//! Reads sizes, times, switches and page sizes as people type them.

use core::time::Duration;

use crate::sys::Backing;

/// Without white space, and without the quotes that env files pass on.
#[inline(never)]
pub(super) fn bare(text: &str) -> &str {
    let text = text.trim();
    let unquoted = ['"', '\''].into_iter().find_map(|quote| text.strip_prefix(quote)?.strip_suffix(quote));
    unquoted.unwrap_or(text).trim()
}

#[inline(never)]
fn is_one_of(text: &str, words: &[&str]) -> bool {
    words.iter().any(|word| word.eq_ignore_ascii_case(text))
}

pub(crate) fn parse_switch(text: &str) -> Option<bool> {
    let text = bare(text);
    let on = is_one_of(text, &["1", "on", "yes", "y", "true", "enable", "enabled", "always"]);
    (on || is_one_of(text, &["0", "off", "no", "n", "false", "disable", "disabled", "never"])).then_some(on)
}

/// Parses a size, or one of the ways in which people and cgroups say "no limit".
pub(crate) fn parse_limit(text: &str) -> Option<usize> {
    let is_none =
        is_one_of(bare(text), &["none", "off", "no", "false", "max", "unlimited", "infinity", "-1"]);
    match parse_size(text) {
        Some(0) => Some(usize::MAX),
        // A smaller number is more likely a forgotten unit than meant.
        size => size.filter(|&bytes| bytes >= 1 << 20).or(is_none.then_some(usize::MAX)),
    }
}

/// Parses `thp`, `small`, or the size of a page.
pub fn parse_pages(text: &str) -> Option<Backing> {
    if is_one_of(bare(text), &["thp", "transparent"]) {
        return Some(Backing::Thp);
    }
    match parse_size(text) {
        Some(4096) => Some(Backing::Small),
        Some(size) => Backing::ALL.into_iter().find(|backing| backing.hugetlb_size() == Some(size)),
        None => is_one_of(bare(text), &["small"]).then_some(Backing::Small),
    }
}

/// Parses `4096`, `4G`, `4 gb`, `4Gi`, `1.5GiB` or `1_000k`. Every unit is a power of 1024.
pub fn parse_size(text: &str) -> Option<usize> {
    let (number, unit) = split_number(text)?;
    usize::try_from(scale(number, 1 << parse_unit(unit)?)?).ok()
}

/// Parses `500ms`, `10 s`, `1.5min`, `0` or `never`. Any other number needs a unit.
pub(crate) fn parse_delay(text: &str) -> Option<Duration> {
    const UNITS: [(u64, &[&str]); 5] = [
        (1, &["ms", "msec", "millis", "milliseconds"]),
        (1000, &["s", "sec", "secs", "second", "seconds"]),
        (60_000, &["m", "min", "mins", "minute", "minutes"]),
        (3_600_000, &["h", "hr", "hour", "hours"]),
        (86_400_000, &["d", "day", "days"]),
    ];
    if is_one_of(bare(text), &["never", "infinity", "inf", "max", "-1"]) {
        return Some(Duration::MAX);
    }
    let ms = match split_number(text)? {
        (number, "") => scale(number, 1).filter(|&number| number == 0),
        (number, unit) => scale(number, UNITS.iter().find(|(_, names)| is_one_of(unit, names))?.0),
    };
    ms.map(Duration::from_millis)
}

/// A decimal number, and the unit behind it.
fn split_number(text: &str) -> Option<(&str, &str)> {
    let text = bare(text);
    let text = text.strip_prefix('+').unwrap_or(text);
    let digits = text.bytes().take_while(|byte| matches!(byte, b'0'..=b'9' | b'_' | b'.')).count();
    text.split_at_checked(digits).map(|(number, unit)| (number, unit.trim_start()))
}

/// A decimal number times its unit, rounded down.
#[inline(never)]
fn scale(number: &str, unit: u64) -> Option<u64> {
    let (whole, fraction) = number.split_once('.').unwrap_or((number, ""));
    // A fraction of the smallest unit is more likely a forgotten unit than meant.
    if !number.bytes().any(|byte| byte.is_ascii_digit()) || (unit == 1 && whole.len() < number.len()) {
        return None;
    }
    let values =
        |part| str::chars(part).filter(|&digit| digit != '_').map(|digit| digit.to_digit(10).map(u64::from));
    let whole = values(whole).try_fold(0u64, |sum, digit| sum.checked_mul(10)?.checked_add(digit?))?;
    let fraction = values(fraction).try_rfold(0u64, |sum, digit| Some((digit? * unit + sum) / 10))?;
    whole.checked_mul(unit)?.checked_add(fraction)
}

/// The power of two that a unit stands for.
fn parse_unit(unit: &str) -> Option<u32> {
    if is_one_of(unit, &["", "b", "byte", "bytes"]) {
        return Some(0);
    }
    let (prefix, rest) = unit.split_at_checked(1)?;
    let power = ["k", "m", "g", "t"].iter().position(|known| known.eq_ignore_ascii_case(prefix))?;
    is_one_of(rest, &["", "b", "i", "ib"]).then_some(10 * (power as u32 + 1))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sizes_are_read_as_people_type_them() {
        for text in [
            "2M",
            "2mb",
            " 2MiB",
            "2 Mi\r\n",
            "2048kB",
            "2_097_152",
            "'2m'",
            "\" 2 MB \"",
            "2.0M",
            "+2\u{a0}M",
        ] {
            assert_eq!(parse_size(text), Some(2 << 20), "{text:?}");
            assert_eq!(parse_pages(text), Some(Backing::Huge2M), "{text:?}");
        }
        assert_eq!(parse_size("1.5G"), Some(3 << 29));
        assert_eq!(parse_size(".25t"), Some(1 << 38));
        assert_eq!(parse_size("0"), Some(0));
    }

    #[test]
    fn doubtful_sizes_are_refused() {
        let long = "9".repeat(30);
        for text in [
            "",
            "G",
            ".",
            "_",
            "-1G",
            "1,5G",
            "1.5",
            "1.2.3G",
            "1e9",
            "4GG",
            "4 G B",
            "1é",
            "16777216T",
            &long,
        ] {
            assert_eq!(parse_size(text), None, "{text:?}");
        }
    }

    #[test]
    fn a_limit_is_a_size_or_a_word_for_none() {
        assert_eq!(parse_limit(" 2Gi\n"), Some(2 << 30));
        assert_eq!(["0", "None", "max", "'off'", "-1"].map(parse_limit), [Some(usize::MAX); 5]);
        assert_eq!(["512", "80%", "on", "-2G"].map(parse_limit), [None; 4]);
    }

    #[test]
    fn a_delay_needs_a_unit_unless_it_is_zero_or_never() {
        for text in ["90s", "90 Seconds\r", "'1.5min'", "1.5 M", "90_000ms", "0.025h"] {
            assert_eq!(parse_delay(text), Some(Duration::from_secs(90)), "{text:?}");
        }
        assert_eq!(parse_delay("1d"), parse_delay("24h"));
        assert_eq!(["0", "0s"].map(parse_delay), [Some(Duration::ZERO); 2]);
        assert_eq!(["Never", "-1"].map(parse_delay), [Some(Duration::MAX); 2]);
        assert_eq!(["10", "1.5", "s", "1,5s", "-2s", "off", "1m30s", "5G"].map(parse_delay), [None; 8]);
    }

    #[test]
    fn pages_and_switches_ignore_case_and_space() {
        for backing in Backing::ALL {
            assert_eq!(parse_pages(&format!(" {}\n", backing.name().to_uppercase())), Some(backing));
        }
        assert_eq!(parse_pages("4k"), Some(Backing::Small));
        assert_eq!([parse_pages("4m"), parse_pages("huge")], [None; 2]);
        assert_eq!([" ON", "0", "2"].map(parse_switch), [Some(true), Some(false), None]);
    }
}
