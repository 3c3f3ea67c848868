//! Sizes, backings, times, addresses and process ids as arguments.

use std::time::Duration;

pub fn size_argument(text: &str) -> Result<usize, &'static str> {
    megablock::__cli::parse_size(text).ok_or("expected a size such as 4096, 64K, 1.5M or 2GiB")
}

pub fn nonzero_size_argument(text: &str) -> Result<usize, &'static str> {
    Some(size_argument(text)?).filter(|&bytes| bytes > 0).ok_or("the least is 1 byte")
}

pub fn pages_argument(text: &str) -> Result<megablock::Backing, &'static str> {
    megablock::__cli::parse_pages(text).ok_or("expected thp, 2m, 1g or small")
}

pub fn time_argument(text: &str) -> Result<Duration, &'static str> {
    let text = text.trim().to_ascii_lowercase();
    let number = text.trim_end_matches(char::is_alphabetic);
    let time = match number.trim().parse::<f64>() {
        // The crate takes no bare number, and not every fraction, so here it gives only the unit.
        Ok(count) => humantime::parse_duration(&format!(
            "1{}",
            if number == text { "s" } else { &text[number.len()..] }
        ))
        .ok()
        .and_then(|unit| Duration::try_from_secs_f64(count * unit.as_secs_f64()).ok()),
        Err(_) => humantime::parse_duration(&text).ok(),
    };
    time.filter(|time| !time.is_zero()).ok_or("expected a time above zero, such as 10, 2.5s, 500ms or 1m")
}

/// A size, or a hexadecimal number.
pub fn offset_argument(text: &str) -> Result<u64, &'static str> {
    let hex = text
        .trim()
        .to_ascii_lowercase()
        .strip_prefix("0x")
        .and_then(|digits| u64::from_str_radix(&digits.replace('_', ""), 16).ok());
    hex.map_or_else(|| size_argument(text).map(|size| size as u64), Ok)
}

pub fn address_argument(text: &str) -> Result<String, &'static str> {
    let is_whole = |(host, port): (&str, &str)| {
        !host.is_empty() && host.contains(':') == host.starts_with('[') && port.parse::<u16>().is_ok()
    };
    let text = text.trim();
    text.rsplit_once(':')
        .is_some_and(is_whole)
        .then(|| text.into())
        .ok_or("expected ADDRESS:PORT, such as 192.0.2.1:7471 or [2001:db8::1]:7471")
}

pub fn pid_argument(text: &str) -> Result<i32, &'static str> {
    let pid = text.trim().parse().ok().filter(|&pid| pid > 0);
    pid.ok_or("expected a process id, which is a number above zero; `pgrep NAME` finds one")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn times_as_people_type_them() {
        for (text, seconds) in [
            ("10", 10.0),
            (" 2.5S ", 2.5),
            (".5", 0.5),
            ("+1e-3", 0.001),
            ("50 ms", 0.05),
            ("0.25ms", 0.000_25),
            ("1M", 60.0),
            ("1.5 mins", 90.0),
            ("0.001h", 3.6),
            ("2 Hours", 7200.0),
            ("1m 30s", 90.0),
            ("100us", 0.0001),
        ] {
            assert_eq!(time_argument(text), Ok(Duration::from_secs_f64(seconds)), "{text}");
        }
        assert!(
            ["", "0", "-1", "s", "soon", "nan", "inf", "1,5", "1e99"]
                .iter()
                .all(|text| time_argument(text).is_err())
        );
    }
}
