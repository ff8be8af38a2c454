import pytest
import tvm
from tvm import te
from tvm.ir.utils import derived_object
from tvm.s_tir import meta_schedule as ms

import harl
from harl.report.reading import read_run
from harl.tir.intrinsics import import_intrinsics
from harl.tir.operator import operator_of
from harl.tir.traces import program_key
from tests.helpers import assert_same_output, this_machine


@derived_object
class Instant(ms.runner.PyRunner):
    def run(self, runner_inputs):
        return [ms.runner.local_runner.LocalRunnerFuture([1e-6]) for _ in runner_inputs]


@pytest.fixture
def quick(simulated):
    """Nothing is built or run."""
    return {"builder": harl.HarlBuilder(), "runner": Instant(), "cost_model": "random"}


def programs(database, mod=None):
    records = database.get_all_tuning_records()
    return [
        program_key(record.as_measure_candidate().sch.mod)
        for record in records
        if mod is None or program_key(record.workload.mod) == program_key(mod)
    ]


def context(mod, seed=1, target=None, strategy=None):
    strategy = strategy or harl.HarlSearch()
    return ms.TuneContext(
        mod,
        target=target or this_machine(),
        space_generator="post-order-apply",
        search_strategy=strategy,
        rand_state=seed,
    )


@pytest.mark.usefixtures("workers_without_torch")
def test_it_is_the_only_changed_argument_beside_the_stock_builder_runner_and_model(
    tmp_path, monkeypatch
):
    mod = operator_of("gemm:32x48x16").workload
    builders, stock = [], ms.builder.Builder.create

    def create(*arguments, **options):
        builders.append(stock(*arguments, **options))
        return builders[0]

    monkeypatch.setattr(ms.builder.Builder, "create", create)
    database = ms.tune_tir(
        mod, this_machine(), str(tmp_path), 2, num_tuning_cores=1, strategy=harl.HarlSearch()
    )
    assert builders[0].initializer is import_intrinsics  # It runs before a build's clock starts.
    assert len(set(programs(database))) == 2
    assert read_run(str(tmp_path)).has_times  # From the logs beside the database.
    assert all(float(r.run_secs[0]) < 1 for r in database.get_all_tuning_records())
    assert_same_output(ms.tir_integration.compile_tir(database, mod, this_machine()).mod, mod)


def test_each_task_keeps_to_its_budget(quick, tmp_path):
    mods = [operator_of(name).workload for name in ("gemm:32x48x16", "conv1d:16x4x8")]
    database = ms.tune_tasks(
        tasks=[context(mod) for mod in mods],
        task_weights=[1, 1],
        work_dir=str(tmp_path),
        max_trials_global=100,
        max_trials_per_task=7,
        num_trials_per_iter=3,
        **quick,
    )
    assert [len(set(programs(database, mod))) for mod in mods] == [7, 7]
    assert len(database) == 14


def test_it_goes_on_from_the_database_and_ends_when_the_space_is_used_up(quick, tmp_path):
    x = te.placeholder((6, 10), name="x")
    k = te.reduce_axis((0, 10), "k")
    mod = operator_of([x, te.compute((6,), lambda i: te.max(x[i, k], axis=k), "top")]).workload
    space = ms.space_generator.PostOrderApply(
        sch_rules=[ms.schedule_rule.ParallelizeVectorizeUnroll(16, 64, [0, 16, 64], True)]
    )
    sizes = []
    for budget in (2, 500, 500):
        database = ms.tune_tir(
            mod,
            this_machine(),
            str(tmp_path),
            budget,
            strategy=harl.HarlSearch(plans=False),
            space=space,
            **quick,
        )
        sizes.append(len(database))
    assert sizes == [2, 6, 6]  # Three unroll depths, serial and parallel.
    assert len(set(programs(database))) == 6


def test_it_learns_from_the_records_of_tvms_own_search(quick, tmp_path):
    mod = operator_of("conv1d:16x4x8").workload
    import_intrinsics()
    database = ms.tune_tir(
        mod, this_machine(), str(tmp_path), 8, strategy="replay-trace", seed=1, **quick
    )
    database = ms.database.JSONDatabase(work_dir=str(tmp_path))
    tuning = context(mod, strategy=(strategy := harl.HarlSearch()))
    tuning.pre_tuning(64, database=database)
    arms = strategy._task.search._arms
    assert sum(len(arm.elites()) for arm in arms) == 8
    proposed = {program_key(each.sch.mod) for each in tuning.generate_measure_candidates()}
    assert not proposed & set(programs(database))


def test_an_operator_with_no_decision_is_tried_once(quick, tmp_path):
    x = te.placeholder((1,), name="x")
    mod = operator_of([x, te.compute((1,), lambda i: x[i] + 1, "y")]).workload
    database = ms.tune_tir(
        mod, this_machine(), str(tmp_path), 50, strategy=harl.HarlSearch(plans=False), **quick
    )
    assert len(database) == 1


def test_a_first_batch_of_which_nothing_builds_stops_the_call_with_the_cause(quick, tmp_path):
    @derived_object
    class Broken(ms.builder.PyBuilder):
        def build(self, build_inputs):
            return [ms.builder.BuilderResult(None, "Timeout, killed") for _ in build_inputs]

    mod = operator_of("gemm:32x48x16").workload
    options = {**quick, "builder": Broken(), "num_trials_per_iter": 8}
    with pytest.raises(harl.HarlError, match=r"first 8 candidate.*built: Timeout, killed"):
        ms.tune_tir(mod, this_machine(), str(tmp_path), 20, strategy=harl.HarlSearch(), **options)


def test_the_seed_settles_the_first_batch():
    mod = operator_of("conv2d:8x8x4x8").workload

    def first_batch(seed):
        tuning = context(mod, seed)
        tuning.pre_tuning(8)
        return [program_key(each.sch.mod) for each in tuning.generate_measure_candidates()]

    assert first_batch(5) == first_batch(5) != first_batch(6)


@pytest.mark.parametrize(
    ("workload", "target"),
    [
        ("gemm:64x64x64,dtype=int8", {"kind": "llvm", "mcpu": "cascadelake", "num-cores": 4}),
        (
            "gemm:64x64x64",
            {"kind": "llvm", "mtriple": "aarch64-linux-gnu", "mattr": ["+neon"], "num-cores": 4},
        ),
        ("gemm:128x128x128,dtype=float16", "nvidia/geforce-rtx-3090"),
        ("softmax:64x256", "nvidia/geforce-rtx-3090"),
    ],
)
def test_it_proposes_for_other_targets_sketches(workload, target):
    tuning = context(operator_of(workload).workload, target=tvm.target.Target(target))
    tuning.pre_tuning(4)
    assert len(tuning.generate_measure_candidates()) == 4
