"""Three settings, with three seeds each, in one report. Run it as: python examples/compare.py"""

import randori


def main(env="pendulum", steps=200_000, rates=(3e-3, 5e-4, 2e-4), seeds=3):
    runs = []
    for lr in rates:
        for seed in range(seeds):
            with randori.Trainer("ppo", env, {"lr": lr}, seed=seed) as trainer:
                result = trainer.fit(steps)
            print(f"{result['run']}: lr {lr}, seed {seed}, return {result['return_mean']:.0f}")
            runs.append(result["run"])
    print(f"See {randori.report(runs, 'runs/compare.html')}")


if __name__ == "__main__":
    main()
