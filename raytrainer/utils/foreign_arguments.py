"""Says what takes the place of other trainers' arguments, such as Lightning's `max_epochs`.

Each key holds names or `fnmatch` patterns, separated by spaces. The first match applies.
"""

from __future__ import annotations

from fnmatch import fnmatchcase

# These have a field of the same meaning in `Trainer` or `Learner`.
_RENAMED = {
    "max_epochs num_train_epochs num_epochs n_epochs": "epochs",
    "steps num_steps max_iters": "max_steps",
    "max_time": "max_seconds",
    "devices num_nodes gpus num_gpus num_processes world_size scaling_config": "workers",
    "accelerator use_cpu no_cuda use_gpu": "device",
    "tp tp_size tp_degree tp_plan tensor_parallel_* tensor_model_parallel_size": "tensor_parallel",
    "cp cp_size cp_degree context_parallel_*": "context_parallel",
    "sp_size sequence_parallel_size sequence_parallel_degree ulysses_*": "context_parallel",
    "default_root_dir output_dir logging_dir save_dir log_dir": "storage_path",
    "run_name": "name",
    "overwrite_output_dir": "if_exists",
    "logger report_to": "loggers",
    "limit_val_batches": "limit_valid_batches",
    "data_seed": "seed",
    "full_determinism": "deterministic",
    "metric_for_best_model": "monitor",
    "greater_is_better": "mode",
    "compute_metrics": "metrics",
    "enable_progress_bar disable_tqdm": "progress",
    "profiler": "profile",
    "failure_config max_failures": "recovery",
    "hparams hyperparameters enable_autolog_hparams": "params",
    "accumulate_grad_batches gradient_accumulation_steps": "grad_accumulation",
    "gradient_clip_val gradient_clip_algorithm max_grad_norm": "clip_norm",
    "bf16* fp16* mixed_precision amp": "precision",
    "gradient_checkpointing* activation_checkpointing*": "grad_checkpointing",
    "torch_compile*": "compile",
    "auto_find_batch_size": "micro_batch_size",
    "optim optimizers configure_optimizers": "optimizer",
    "lr_scheduler": "scheduler",
    "training_step train_step loss loss_fn criterion compute_loss*": "step",
    "label_smoothing_factor label_names": "step",
    "validation_step val_step eval_step": "valid_step",
    "tokenizer processing_class": "processor",
    "model_init": "model",
}
_ADVICE = {
    "lr learning_rate weight_decay momentum adam_* optim_*": (
        "Give it to the optimizer, as in "
        "Learner(optimizer=lambda model: AdamW(model.parameters(), lr=1e-3))"
    ),
    "lr_scheduler_* warmup_steps warmup_ratio": (
        "Give it to the scheduler, in Learner(scheduler=lambda optimizer, total: ...)"
    ),
    "batch_size per_device_*_batch_size train_batch_size eval_batch_size": (
        "Give the DataLoader a batch_size, which is global: the workers share each batch"
    ),
    "num_workers": "Use Trainer(workers=...) for training processes, or the DataLoader's own",
    "dataloader_* data_collator train_sampling_strategy length_column_name group_by_length": (
        "Set it on the DataLoader"
    ),
    "remove_unused_columns": "Remove the columns from the dataset, or in the collate_fn",
    "train_dataset eval_dataset": "Pass DataLoaders to fit(learner, train, valid)",
    "val_check_interval check_val_every_n_epoch eval_strategy evaluation_strategy eval_steps": (
        "Use Trainer(validate_every=rt.Every(...)), with steps or epochs"
    ),
    "save_strategy save_steps every_n_epochs every_n_train_steps train_time_interval": (
        "Use Trainer(checkpoints=rt.Checkpoints(every=rt.Every(...)))"
    ),
    "save_total_limit save_top_k save_last num_to_keep": (
        "Use rt.Checkpoints(keep=[rt.KeepLast(n), rt.KeepBest(n=n)])"
    ),
    "enable_checkpointing": "Checkpoints are on, and Trainer(checkpoints=None) turns them off",
    "save_only_model save_weights_only push_to_hub hub_*": (
        "result.export(path) writes a folder with the model alone, to serve or to upload"
    ),
    "load_best_model_at_end": "Use result.best_checkpoint, or checkpoint='best'",
    "resume_from resume_from_checkpoint ckpt_path": (
        "A run resumes by its name, and fit(resume_from=...) starts from another run"
    ),
    "ignore_data_skip": "Use fit(resume_from=..., new_data=True)",
    "patience early_stopping_patience": "Use Trainer(early_stopping=rt.EarlyStopping(patience=n))",
    "min_epochs min_steps": "Use rt.EarlyStopping(warmup=n), which counts validations",
    "log_every_n_steps logging_steps logging_strategy": (
        "Give the logger an interval, as in Trainer(loggers=[rt.MLflow(every_steps=n)])"
    ),
    "project": "Use Trainer(loggers=[rt.WandB(project)]), or rt.MLflow(experiment=...)",
    "model_registry": "Use Trainer(loggers=[rt.MLflow(register=...)])",
    "fsdp fsdp_config deepspeed": "Use Trainer(strategy='fsdp'), 'zero1' or an rt.FSDP(...)",
    "parallelism_config": "Use Trainer(context_parallel=..., tensor_parallel=..., strategy=...)",
    "overfit_batches limit_test_batches limit_predict_batches": (
        "Pass less data, such as a torch.utils.data.Subset"
    ),
    "reload_dataloaders_every_n_epochs": "rt.Shards(function) builds the data for each epoch",
    "do_train do_eval do_predict eval_on_start": "Call fit, evaluate or predict",
    "include_num_input_tokens_seen": "Return rt.Output(tokens=...) from the step",
    "benchmark tf32": "Set the switch in torch.backends before fit, and the workers follow it",
    "detect_anomaly debug": "Use Learner(on_nonfinite='raise'), and trainer.replay for the step",
    "use_cache use_liger_kernel liger_kernel_config neftune_noise_alpha": (
        "Set it up where the model is built"
    ),
    "barebones": "Use Trainer(loggers=[], checkpoints=None, progress='none')",
    "sync_batchnorm average_tokens_across_devices use_distributed_sampler": (
        "Leave it out: batches are split for you, and losses and BatchNorm cover the whole batch"
    ),
    "num_sanity_val_steps enable_model_summary inference_mode plugins ddp_* local_rank "
    "accelerator_config torch_empty_cache_steps logging_first_step "
    "logging_nan_inf_filter log_on_each_node log_level log_level_replica trackio_* eval_delay "
    "prediction_loss_only eval_do_concat_batches eval_use_gather_object eval_accumulation_steps "
    "include_for_metrics batch_eval_metrics save_on_each_node enable_jit_checkpoint "
    "restore_callback_states_from_checkpoint skip_memory_metrics": (
        "It has no counterpart here, so leave it out"
    ),
}


def field_for(name: str) -> str | None:
    """Return the field of `Trainer` or `Learner` that means what `name` means elsewhere, if any."""
    return _look_up(_RENAMED, name)


def advice_for(name: str) -> str | None:
    """Return what to do in place of another trainer's argument that matches no single field."""
    return _look_up(_ADVICE, name)


def _look_up(table: dict[str, str], name: str) -> str | None:
    """Return the first value of `table` whose key has a pattern that matches `name`."""
    for patterns, value in table.items():
        if any(fnmatchcase(name, pattern) for pattern in patterns.split()):
            return value
    return None
