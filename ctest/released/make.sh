#!/bin/sh
# Shows how release 0.1.0 wrote the files in stored/. They stand for what users have stored, so
# never write them again: a later release adds a folder of its own. Run it in an empty folder that
# holds k.so, built from plugin.c.
few='--property accuracy --shrink-time 5s'
attncheck verify k.so $few --cases 3 --out passed
WRONG=1 attncheck verify k.so $few --cases 2 --where 'tq>=3' --out failed
for i in 1 2; do attncheck verify k.so $few --cases 2 --shard $i/2 --out shard-$i; done
attncheck bench k.so --case 'tq=4 d=8 dtype=fp32' --case 'tq=16 d=8 dtype=fp32' --time 0 --out timed
attncheck report timed --format json > timed.json
attncheck report failed --format json > failed.json
rm failed/report.* failed/*.xml failed/*.csv shard-?/report.* shard-?/*.xml shard-?/*.csv
rm timed/report.* timed/*.xml timed/*.csv
attncheck gate k.so $few --cases 4 --baseline baseline.toml --update
case='softmax_attention tq=3 tk=2 d=8 dtype=fp32'
attncheck repro "$case" --kernel k.so --dump right.safetensors
WRONG=1 attncheck repro "$case" --kernel k.so --dump wrong.safetensors
WRONG=1 attncheck repro "$case" --after "$case seed=1" --kernel k.so --save regression.toml
rm right_repro.py wrong_repro.py
