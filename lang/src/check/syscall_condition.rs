//! Checks a `when { ... }` on system calls.
//!
//! The kernel reads some arguments as only 32 bits. A larger number is an error if any of the rule's calls
//! reads the argument that way.

use std::collections::BTreeSet;

use super::cursor::Result;
use crate::ast::{Expr, ExprKind};
use crate::comparison::Comparison;
use crate::diagnostic::{Code, Diagnostic, Span};
use crate::policy::Condition;
use crate::syscalls::{MAX_ARGUMENTS, Syscall};

pub fn check(expr: &Expr<'_>, calls: &BTreeSet<Syscall>) -> Result<Condition> {
    let each = |exprs: &[Expr<'_>]| exprs.iter().map(|expr| check(expr, calls)).collect::<Result<Vec<_>>>();
    match &expr.unwrapped().kind {
        ExprKind::Any(exprs) => Ok(Condition::Any(each(exprs)?)),
        ExprKind::All(exprs) => Ok(Condition::All(each(exprs)?)),
        ExprKind::Not(inner) => Ok(Condition::Not(Box::new(check(inner, calls)?))),
        ExprKind::Compare(left, operator, right) => test(left, *operator, Some(right), calls),
        // A mask alone asks whether any of its bits is set.
        ExprKind::Mask(..) => test(expr, Comparison::NotEqual, None, calls),
        _ => Err(bad_condition(&expr.span, "a system call's arguments are compared with == != < <= > >=")),
    }
}

/// Checks one comparison. With no `right`, the argument is compared with zero.
fn test(
    left: &Expr<'_>,
    operator: Comparison,
    right: Option<&Expr<'_>>,
    calls: &BTreeSet<Syscall>,
) -> Result<Condition> {
    let (name, mask) = match &left.unwrapped().kind {
        ExprKind::Mask(name, mask) => (&**name, Some(mask)),
        _ => (left, None),
    };
    let arg = word(name)
        .strip_prefix("arg")
        .and_then(|n| n.parse::<u8>().ok())
        .filter(|n| usize::from(*n) < MAX_ARGUMENTS);
    let arg = arg.ok_or_else(|| {
        bad_condition(&name.span, "a system call's condition starts with one of arg0 to arg5")
    })?;
    let narrow = calls.iter().find(|call| !call.is_wide(arg));
    let mask = mask.map_or(Ok(u64::MAX), |mask| number(mask, narrow))?;
    let value = right.map_or(Ok(0), |value| number(value, narrow))?;
    Ok(Condition::Test { arg, mask, operator, value })
}

fn word<'a>(expr: &'a Expr<'_>) -> &'a str {
    if let ExprKind::Word(word) = expr.unwrapped().kind { word } else { "" }
}

/// Parses a number. `narrow` is a call of the rule that reads only 32 bits of the argument, if there is one.
fn number(item: &Expr<'_>, narrow: Option<&Syscall>) -> Result<u64> {
    let word = word(item);
    let (negative, digits) = word.strip_prefix('-').map_or((false, word), |digits| (true, digits));
    let size = match digits.split_at_checked(2) {
        Some(("0x", hex)) => u64::from_str_radix(hex, 16),
        Some(("0o", octal)) => u64::from_str_radix(octal, 8),
        Some(_) if digits.starts_with('0') => {
            return Err(bad_condition(&item.span, "a leading 0 is ambiguous; octal starts with 0o"));
        }
        _ => digits.parse(),
    };
    let size = size.map_err(|_| {
        bad_condition(&item.span, "this is not a decimal, 0x or 0o number of at most 64 bits")
    })?;
    match narrow {
        Some(call) if size > u64::from(u32::MAX) => {
            Err(bad_condition(&item.span, &format!("`{}` reads only 32 bits of this argument", call.name)))
        }
        _ => Ok(if negative { size.wrapping_neg() } else { size }),
    }
}

/// Fills `args` with the values that a request's condition gives. Returns false unless the condition is made
/// of `argN == VALUE` tests joined by `&&`, with each argument at most once.
pub fn arguments(condition: &Condition, args: &mut [Option<u64>; MAX_ARGUMENTS]) -> bool {
    match *condition {
        Condition::All(ref all) => all.iter().all(|condition| arguments(condition, args)),
        Condition::Test { arg, mask: u64::MAX, operator: Comparison::Equal, value } => {
            args.get_mut(usize::from(arg)).is_some_and(|slot| slot.replace(value).is_none())
        }
        _ => false,
    }
}

fn bad_condition(span: &Span, message: &str) -> Diagnostic {
    Diagnostic::new(
        Code::BadCondition,
        span.clone(),
        message,
        "for example: when { arg0 == 2 && arg1 & 0xf != 3 }",
    )
}
