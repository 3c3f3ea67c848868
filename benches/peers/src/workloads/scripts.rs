//! A program that embeds a real interpreter.

use fastrand::Rng;
use rhai::{Array, Dynamic, Engine, Map, Scope};

use super::programs::word;

const SCRIPT: &str = r#"
    let totals = #{};
    for order in orders.filter(|order| order.amount > 10) {
        let key = order.customer.sub_string(0, 2).to_upper();
        if key !in totals {
            totals[key] = #{ amount: 0, notes: [] };
        }
        totals[key].amount += order.amount;
        totals[key].notes.push(`${order.customer} has ordered ${order.amount} of ${order.item}`);
    }
    let lines = totals.values().map(|total| `${total.amount} in ${total.notes}`);
    lines.reduce(|sum, line| sum + line.split(" ").len(), 0)
"#;

fn order(random: &mut Rng) -> Dynamic {
    let mut order = Map::new();
    order.insert("customer".into(), word(random).into());
    order.insert("item".into(), word(random).into());
    order.insert("amount".into(), random.i64(0..100).into());
    order.into()
}

/// Compiles a script for each batch of orders, and runs it to make a report.
pub fn orders() -> u64 {
    let mut random = Rng::with_seed(23);
    let engine = Engine::new();
    let mut checksum = 0;
    for _ in 0..60 {
        let orders: Array = (0..random.usize(20..500)).map(|_| order(&mut random)).collect();
        let mut scope = Scope::new();
        scope.push("orders", orders);
        checksum += engine.eval_with_scope::<i64>(&mut scope, SCRIPT).unwrap() as u64;
    }
    checksum
}
